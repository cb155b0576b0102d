"""Data that would make a score meaningless is named, and the advice that comes with it works."""

import json
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from PIL import Image
from samples import as_read, command, said, split_of, suggested, table, write_picture

import fl_sim

FEW = {"clients": 2, "partition": "iid", "min_samples": 1}


def labelled(*names, count=24):
    return table("path,label", [(f"{n}.png", names[n % len(names)]) for n in range(count)])


@pytest.mark.parametrize(
    ("names", "is_suspect"),
    [
        (("benign", "benign."), True),
        (("basal cell", "basal_cell"), True),
        (("nevus", "naevus"), True),
        (("pneumonia", "pnuemonia"), True),
        (("malignant", "malignent"), True),
        (("typical", "atypical"), False),
        (("microcytic", "macrocytic"), False),
        (("HER2+", "HER2-"), False),
        (("grade 1", "grade 2"), False),
        (("<5", ">5"), False),
        (("horse", "house"), False),
        (("castle", "cattle"), False),
        (("hypoplasia", "hyperplasia"), False),
    ],
)
def test_classes_that_are_spelt_nearly_alike(names, is_suspect):
    warnings = split_of(data=labelled(*names), **FEW).warnings
    assert ["nearly alike" in one for one in warnings] == [True] * is_suspect


def test_a_class_that_only_one_site_or_one_split_has():
    rows = [
        (f"{n}.png", "xy"[n % 2], "ab"[n // 2 % 2], "train" if n < 16 else "test")
        for n in range(24)
    ]
    assert not split_of(data=table("path,label,client,split", rows), min_samples=1).warnings
    rows += [("24.png", "z", "a", "test")]
    text = said(split_of(data=table("path,label,client,split", rows), min_samples=1))
    assert "only one site has each of these classes: 'z' (a)" in text
    assert "classes that no training image has: z" in text


def test_a_list_with_the_patient_first_is_offered_its_real_label_column():
    rows = [(f"film-{n}.png", f"A{7000 + n}", ("ill", "well")[n % 2], "north") for n in range(24)]
    table("", rows)
    Path("list.txt").write_text("\n".join(" ".join((b, a, c, d)) for a, b, c, d in rows))
    with pytest.raises(fl_sim.InputError) as refusal:
        split_of(data="list.txt", **FEW)
    assert split_of(data="list.txt", **FEW, **suggested(refusal.value)).classes == ("ill", "well")
    assert "24 classes in 24 images" in said(
        split_of(data="list.txt", columns="path=2,label=1", **FEW)
    )


@pytest.mark.parametrize("separator", ["\uff0c", "\u3001", "\uff1b"])
def test_findings_that_are_joined_by_a_wide_separator(separator):
    data = labelled("cataract", "drusen", f"cataract{separator}drusen")
    assert split_of(data=data, task="multi-label", **FEW).classes == ("cataract", "drusen")


@pytest.mark.parametrize("separator", ["#", " and ", " - "])
def test_an_unknown_separator_is_named(separator):
    data = labelled("cataract", "drusen", f"cataract{separator}drusen")
    assert f"joins other classes with '{separator}'" in said(split_of(data=data, **FEW))


def textured(seed):
    coarse = np.random.default_rng(seed).integers(0, 255, (6, 6), np.uint8)
    return Image.fromarray(coarse).resize((32, 32))


@pytest.mark.parametrize(
    ("place", "change", "warning"),
    [
        ("train/0/copy.png", lambda one: one, "duplicates in other splits"),
        ("test/0/copy.png", lambda one: one, "1 of the 41 images repeat another"),
        ("test/1/copy.png", lambda one: one, "stored under two or more labels"),
        ("train/0/copy.jpg", lambda one: one, "1 test images have near copies in train"),
        ("train/0/copy.png", lambda one: one.transpose(0), "1 test images have near copies"),
        ("train/0/copy.png", lambda _: textured(99), ""),
    ],
)
def test_copies_of_a_test_image(place, change, warning):
    for number in range(40):
        file = Path("scans", "test" if number < 10 else "train", str(number % 2), f"{number}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        textured(number).save(file)
    change(textured(0)).save(Path("scans", place))
    warnings = " ".join(split_of(data="scans", **FEW | {"clients": 1}).warnings)
    assert warning in warnings and bool(warnings) == bool(warning)


def test_a_patient_inside_a_files_name_can_be_made_the_group():
    rows = [(f"{10 + 3 * n}_{eye}.png", n % 2) for n in range(12) for eye in ("left", "right")]
    first = split_of(data=table("path,label", rows), **FEW)
    split = split_of(data="labels.csv", **FEW, **suggested(said(first)))
    assert as_read(split, "group")["13_right.png"] == ("1", "13") and not split.warnings


@pytest.mark.parametrize("has_splits", [False, True])
def test_ids_that_each_site_numbers_for_itself(has_splits):
    rows = [
        (f"{site}/{n}.png", n % 2, site, n // 2, "train" if (n // 2 + at) % 3 else "test")
        for at, site in enumerate("ab")
        for n in range(12)
    ]
    data = table(
        "path,label,client,group" + ",split" * has_splits, [r[: 4 + has_splits] for r in rows]
    )
    advice = suggested(command("data", "--data", data, "--json")[2])
    _, output, errors = command("data", "--data", data, "--json", "--columns", advice["columns"])
    assert json.loads(output)["patients"] == 12 and not errors


def test_a_table_without_a_suffix_whose_rows_are_folders():
    for study in range(12):
        for view in range(2):
            write_picture(f"study{study}/{view}.png")
    Path("studies").write_text("path,label\n" + "\n".join(f"study{n}/,{n % 2}" for n in range(12)))
    expected = {f"study{n}/{view}.png": str(n % 2) for n in range(12) for view in range(2)}
    assert as_read(split_of(data="studies", **FEW)) == expected


def test_a_merged_cell_has_its_value_in_every_row():
    sheet = (book := openpyxl.Workbook()).active
    sheet.append(["path", "label", "group"])
    for number in range(24):
        write_picture(f"{number}.png")
        sheet.append([f"{number}.png", "xy"[number // 3 % 2], f"p{number // 3}"])
    for first in range(2, 26, 3):
        for column in "BC":
            sheet.merge_cells(f"{column}{first}:{column}{first + 2}")
    book.save("labels.xlsx")
    expected = {f"{n}.png": ("xy"[n // 3 % 2], f"p{n // 3}") for n in range(24)}
    assert as_read(split_of(data="labels.xlsx", **FEW), "group") == expected
