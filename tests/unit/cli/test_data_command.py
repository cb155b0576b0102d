import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import command, write_classes


def test_the_data_command_shows_duplicates_missing_classes_and_untested_clients(tmp_path):
    write_classes(tmp_path / "data/a/train")
    write_classes(tmp_path / "data/a/test", each=2, seed=1)
    write_classes(tmp_path / "data/b/train", seed=2, classes=("bar", "dot"))
    shutil.copy("data/a/train/bar/3.png", "data/a/test/bar/copy.png")
    status, output, errors = command(
        "data", "--data", "data", "--partition", "domain", "--out", "check"
    )
    assert status == 0
    assert "a/train/bar/3.png (a, train), a/test/bar/copy.png (a, test)" in output
    assert output.splitlines()[3].split() == ["b", "16", "0", "0", "ring"]
    assert "no test images, and get no accuracy: b" in errors
    # The split, the histograms, three classes and two sites.
    assert Path("check/data.html").read_text().count("<img") == 7


def test_data_does_not_describe_the_digits_in_the_place_of_real_sites():
    status, output, errors = command("data", "--federation", "kits/server")
    assert (status, output) == (2, "") and "is not a kit" in errors


@pytest.mark.parametrize(
    ("words", "note"),
    [
        ("--lr 0.1 --rounds 3 --seed 1", "--rounds, --lr are ignored, since this command only"),
        ("--partition iid --alpha 3", "`alpha` is ignored"),
        ("--shards 3", "`shards` is ignored"),
        ("--bit-depth 12", "--bit-depth is ignored, since the data holds arrays"),
        ("--data-root here", "--data-root is ignored"),
        ("--alpha 3 --seed 1 --method fedavg", ""),
    ],
)
def test_data_names_the_flags_that_do_not_bear_on_the_split(shapes, words, note):
    status, _, errors = command("data", "--data", shapes, "--clients", 2, "--json", *words.split())
    assert status == 0 and note in errors and ("ignored" in errors) == bool(note)


@pytest.mark.parametrize(("dtype", "is_ignored"), [(np.uint8, True), (np.uint16, False)])
def test_bit_depth_is_named_as_ignored_where_no_image_has_16_bits(dtype, is_ignored):
    generator = np.random.default_rng(0)
    for label in ("bar", "dot"):
        Path("data", label).mkdir(parents=True)
        for index in range(8):
            pixels = generator.integers(0, 256, (8, 8)).astype(dtype)
            Image.fromarray(pixels).save(f"data/{label}/{index}.png")
    status, _, errors = command("data", "--data", "data", "--clients", 1, "--bit-depth", 8)
    assert status == 0
    assert ("`bit-depth` is ignored" in errors) == is_ignored


@pytest.mark.parametrize(("val_fraction", "is_ignored"), [(0, True), (0.2, False)])
def test_select_by_is_named_as_ignored_without_validation_images(shapes, val_fraction, is_ignored):
    words = ["--select-by", "loss", "--val-fraction", val_fraction]
    status, _, errors = command("data", "--data", shapes, "--clients", 2, *words)
    assert status == 0
    assert ("`select-by` is ignored: there are no validation" in errors) == is_ignored
