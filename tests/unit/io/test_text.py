from pathlib import Path

import pytest

from fl_sim.io.text import read_text

NAMES = ["é", "Tromsø", "naïve €", "µm²", "“q”", "°C", "良性", "سرطان", "Łódź", "a\xa0b", "\u200b"]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
)
def test_text_that_is_not_prose_is_read_in_its_own_encoding(encoding):
    for name in (one for one in NAMES if one.encode(encoding, "ignore").decode(encoding) == one):
        rare = "path,label\n" + "".join(
            f"{i}.png,{name if i == 777 else 'x'}\n" for i in range(999)
        )
        for text in (
            f'target = "{name}"',
            f"path|label\n0.png|{name}",
            f"# coding: cp1252 {name}",
            rare,
        ):
            Path("file").write_bytes(text.encode(encoding))
            assert read_text(Path("file")) == text
