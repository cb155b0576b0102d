"""Folders that look like another task than theirs. Each message's flags must put that right."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import (
    CLASSES,
    as_read,
    split_of,
    suggested,
    write_classes,
    write_domains,
    write_picture,
)

import fl_sim


def read(**settings):
    return split_of(**{"data": "data", "clients": 1, "min_samples": 2} | settings)


def complaint(**settings):
    try:
        return "\n".join(read(**settings).warnings)
    except fl_sim.InputError as error:
        return str(error)


def write(*patterns):
    """Returns the classes of the first pattern's images."""
    written = [
        {
            pattern.format(c=name, n=10 * label + n, p=(10 * label + n) // 3): name
            for label, name in enumerate(CLASSES)
            for n in range(9)
        }
        for pattern in patterns
    ]
    for path in (path for paths in written for path in paths):
        write_picture(Path("data", path))
    return written[0]


@pytest.mark.parametrize(
    ("images", "others", "cause"),
    [
        ("{c}/images/{n}.png", "{c}/masks/{n}.png", "masks/ holds masks"),
        ("{c}/img/{n}.png", "{c}/Lung Masks/m{n}.png", "Lung Masks/ holds masks"),
        ("images/{c}/{n}.png", "labels/{c}/{n}.png", "27 of the 54 files look like masks"),
        ("{c}/x ({n}).png", "{c}/x ({n})_mask_1.png", "27 of the 54 files look like masks"),
        ("{c}/{n}.jpg", "{c}/{n}_Segmentation.png", "look like masks"),
        ("{c}/{n}.png", "{c}/mask_{n}.png", "look like masks"),
        ("train/{c}/{n}.png", "test/{n}.png", "is a split with no class folders"),
        ("train/{c}/{n}.png", "test_images/{n}.png", "is a split with no class folders"),
        ("{c}/{n}.png", "{c}/thumbs/{p}.png", "more in folders inside those"),
        ("{c}/{n}.png", "Validation/{n}.png", "Validation/ would be taken for a class"),
        ("{c}/{n}.png", "{c} - Copy/{n}.png", "Copy/ would be taken for a class"),
    ],
)
def test_files_that_are_not_to_be_classified_are_pointed_out(images, others, cause):
    expected = write(images, others)
    text = complaint()
    assert cause in text
    split = read(**suggested(text))
    assert (as_read(split), split.warnings) == (expected, [])


def test_images_and_masks_alone_are_no_task():
    write("images/{n}.png", "masks/{n}.png")
    assert "only the class 'images'" in complaint(**suggested(complaint()))


def test_masks_with_no_telling_name_are_known_by_their_colours():
    write("{c}/{n}.png")
    for number in range(9):
        Image.fromarray(np.eye(8, k=number - 4, dtype=np.uint8) * 255).save(
            f"data/bar/x{number}.png"
        )
    assert "9 of the 36 images look like masks" in complaint()


@pytest.mark.parametrize("pattern", ["{c}/case{p}/{n}.png", "all/{c}/{c}{p}x/{n}.png"])
def test_class_and_then_patient_is_pointed_out_and_read_on_request(pattern):
    expected = write(pattern)
    text = complaint()
    assert "<class>/<patient>/" in text
    split = read(**suggested(text))
    assert as_read(split, "group") == {p: (c, p.split("/")[-2]) for p, c in expected.items()}
    train, test = (set(split.clients["c00"][side].patients()) for side in ("train", "test"))
    assert not train & test and not split.warnings


def test_patient_and_then_class_is_pointed_out():
    expected = write(
        "1025{n}/{c}/a.png", "1025{n}/bar/b.png", "1025{n}/dot/c.png", "1025{n}/ring/d.png"
    )
    found = as_read(read(**suggested(complaint())), "group")
    assert all(found[path] == (name, path.split("/")[0]) for path, name in expected.items())


@pytest.mark.parametrize(
    "folder", ["patient_{p:03}_node_1", "TCGA-A1-{p}", "P{p:02}", "8{p:04}", "1be13271ae2{p}a"]
)
def test_patients_taken_for_classes_are_pointed_out(folder):
    write(folder + "/{n}.png")
    assert "look like patients" in complaint()


def test_splits_inside_the_classes_are_refused_and_read_on_request():
    write("{c}/train/{n}.png", "{c}/test/{n}.png")
    held = read(**suggested(complaint())).clients["c00"]
    assert all("/test/" in held["test"].cache.describe(at) for at in held["test"].indices)
    assert (len(held["train"]), len(held["test"])) == (27, 27)


def test_a_label_file_beside_the_folders_is_pointed_out():
    write("train_images/{n}.png", "test_images/{n}.png")
    Path("data/train.csv").write_text("id,label")
    assert "train.csv is not read" in complaint()
    shutil.rmtree("data")
    write("{c}/{n}.png")
    Path("data/labels.xlsx").touch()
    assert "labels.xlsx is not read" in complaint()
    assert not complaint(exclude="labels.xlsx")


@pytest.mark.parametrize("zipped", [False, True])
def test_a_nested_copy_is_refused(zipped):
    write_domains(Path("data/set [1]"), ["train", "test"])
    shutil.copytree("data/set [1]", "copy")
    shutil.move("copy", "data/set [1]/again")
    data = shutil.make_archive("data", "zip", "data") if zipped else "data"
    text = complaint(data=data)
    assert "set [1]/again is a second copy of 48" in text
    assert len(as_read(read(data=data, **suggested(text)))) == 48


@pytest.mark.parametrize(
    "classes",
    [
        ("00000", "00001", "00002"),
        ("n01440764", "n01443537"),
        ("train", "test tube", "bullet train", "car", "bus"),
        ("grade0", "grade1"),
        ("p16", "p53"),
        tuple(f"class_{n:03}" for n in range(6)),
        ("C341", "C509", "D050", "A549", "HEK293", "MCF7"),
        ("100", "200", "400"),
    ],
)
def test_ordinary_classes_raise_no_doubt(classes):
    write_classes(Path("data"), classes=classes)
    Path("data/README.txt").touch()
    assert not complaint()


def test_a_class_named_mask_can_be_confirmed():
    write_classes(Path("data"), classes=("mask", "bare"))
    assert not complaint(columns="label=folder1")


def test_a_pattern_that_matches_nothing_is_pointed_out():
    write("{c}/{n}.png")
    assert "'BAR' in `exclude` matches no file" in complaint(exclude="BAR")
    assert read(exclude="bar\\*").classes == CLASSES[1:]


def test_numbered_folders_inside_diagnoses_are_pointed_out():
    write_domains(Path("data"), ["Benign", "Malignant"], classes=("1", "2", "3"))
    assert read(**suggested(complaint())).classes == ("Benign", "Malignant")


def test_patients_in_the_files_names_are_pointed_out():
    write("{c}/patient{p:03}_slice{n}.png")
    assert "names hold what looks like a patient's id" in complaint()


@pytest.mark.parametrize(
    "patterns",
    [
        ("training_set/{c}/{n}.png", "Test Set/{c}/{n}.png"),
        ("{c}/train/case{p}/{n}.png", "{c}/test/case1{p}0/{n}.png"),
    ],
)
def test_the_offered_flag_keeps_a_sources_own_splits(patterns):
    trained = write(*patterns)
    held = read(**suggested(complaint())).clients["c00"]["train"]
    assert set(map(held.cache.describe, held.indices)) == set(trained)


def test_files_of_one_name_and_size_are_no_copy_if_they_differ():
    for number, folder in enumerate(["a", "b", "more/a", "more/b"]):
        Path("data", folder).mkdir(parents=True)
        Image.new("L", (8, 8), number).save(f"data/{folder}/0.bmp")
    assert "cannot tell the class" in complaint()


def test_domains_that_share_no_class_are_pointed_out():
    write_classes(Path("data/benign"), classes=("ada", "bo"))
    write_classes(Path("data/mole"), seed=1, classes=("cy", "di"))
    assert "<class>/<patient>/" in read().warnings[0]
