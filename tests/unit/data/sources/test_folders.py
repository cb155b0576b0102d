import json
import struct
import zlib
from pathlib import Path

import pytest
from samples import CLASSES, command, flags, split_of, write_classes, write_domains


def test_mixed_sizes_are_resized_and_a_missing_class_shifts_no_label(tmp_path):
    write_classes(tmp_path / "data/a", side=50)
    write_classes(tmp_path / "data/b", classes=("dot", "ring"), side=9)
    (tmp_path / "data/b/bar").mkdir()
    split = split_of(data="data", partition="domain")
    assert (split.classes, split.image_size) == (CLASSES, 32)
    assert set(split.clients["b"]["train"].labels(split.classes)) == {1, 2}


@pytest.mark.parametrize("layout", ["{split}/{domain}", "{domain}/{split}"])
def test_existing_split_folders_are_honoured(tmp_path, layout):
    for domain in ("a", "b"):
        for seed, (split, each) in enumerate({"Train": 5, "val": 1, "test": 2, "full": 6}.items()):
            if split != "full" or layout.startswith("{domain}"):
                write_classes(
                    tmp_path / "data" / layout.format(split=split, domain=domain),
                    each,
                    seed,
                    ("car", "train"),
                )
    shown = json.loads(command("data", "--data", "data", "--partition", "domain", "--json")[1])
    assert shown["classes"] == ["car", "train"]
    assert shown["clients"] == {name: {"n_train": 10, "n_val": 2, "n_test": 4} for name in "ab"}


def png_header(width, height):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )


def test_every_unreadable_file_is_named_in_one_pass(tiny, tmp_path):
    write_domains(tmp_path / "data")
    Path("data/art/bar/1.png").write_bytes(Path("data/art/bar/1.png").read_bytes()[:120])
    Path("data/photo/dot/empty.jpg").touch()
    Path("data/toon/ring/big.png").write_bytes(png_header(9000, 9000))
    Path("data/toon/ring/huge.png").write_bytes(png_header(90_000, 90_000))
    status, _, errors = command("run", *flags(tiny | {"data": "data"}))
    assert (status, Path(tiny["out"]).exists()) == (2, False)
    for line in (
        "4 of the 99",
        "art/bar/1.png: image file is truncated",
        "empty.jpg: not a PNG",
        "big.png: 9000 x 9000 is over the limit",
        "huge.png: over the limit",
    ):
        assert line in errors
