from pathlib import Path

import numpy as np
import pytest
from multi_label_scans import FINDINGS, drawn, joined
from samples import as_read, split_of


@pytest.mark.parametrize(
    ("header", "columns", "spell"),
    [
        ("label", "", lambda marks: joined(marks, " | ") or "no finding"),
        ("label", "", lambda marks: joined(marks, ";")),
        ("label", "", lambda marks: f'"{joined(marks, ", ")}"'),
        ("label", "", lambda marks: joined(marks, " ")),
        (
            "label",
            "",
            lambda marks: f'"{joined(marks, ["|", "; ", ", ", "+"][marks[:2] @ (1, 2)])}"',
        ),
        ("label", "", lambda marks: f'"{np.array(FINDINGS)[marks].tolist()}"'),
        (",".join(FINDINGS), "label=edema..nodule", lambda marks: ",".join(map(str, marks))),
        (
            "Nodule,Mass,Edema",
            "label=Edema,Mass,Nodule",
            lambda marks: ",".join(np.where(marks, "1.0", ["", "-1.0", "0.0"])[::-1]),
        ),
    ],
)
def test_each_way_to_write_findings_gives_the_same(scans, header, columns, spell):
    marks = drawn(80, 0)[1]
    rows = [f"{number},{spell(own)}" for number, own in enumerate(marks)]
    Path("labels.csv").write_text("\n".join([f"path,{header}", *rows]))
    given = {"columns": columns, "image_root": scans / "a", "clients": 2}
    split = split_of(data="labels.csv", task="multi-label", **given)
    assert as_read(split) == {str(number): joined(own) for number, own in enumerate(marks)}


@pytest.mark.parametrize("partition", ["dirichlet", "iid", "shards"])
def test_an_npz_file_of_findings_is_dealt_whole(partition):
    images, marks = drawn(90, 0)
    np.savez("chest.npz", train_images=images, train_labels=marks.astype(np.uint8))
    given = {"task": "multi-label", "partition": partition, "clients": 3, "classes": FINDINGS}
    found = as_read(split_of(data="chest.npz", **given))
    assert found == {f"image {number}": joined(own) for number, own in enumerate(marks)}
