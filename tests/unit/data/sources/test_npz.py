import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from samples import command, split_of, write_npz


def write_bomb(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("images.npy", "w") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "|u1", "fortran_order": False, "shape": (10**9, 8, 8)}
        )


IMAGES, LABELS = np.zeros((20, 8, 8), np.uint8), np.arange(20) % 2


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda p: np.savez(p, train_images=IMAGES, train_labels=np.ones((20, 14))), "multi-label"),
        (
            lambda p: np.savez(
                p, train_images=np.zeros((20, 8, 8, 8, 3), np.uint8), train_labels=LABELS
            ),
            "no grey volumes",
        ),
        (lambda p: np.savez(p, images=IMAGES, labels=LABELS.astype(object)), "pickled"),
        (lambda p: np.savez(p, images=IMAGES / 2, labels=LABELS), "float64"),
        (lambda p: np.savez(p, images=IMAGES, labels=LABELS[:5]), "20 images and 5 labels"),
        (lambda p: np.savez(p, images=IMAGES, labels=LABELS - 1), "whole numbers from 0"),
        (lambda p: np.savez(p, x=IMAGES), "It has: x"),
        (lambda p: Path(p).write_bytes(pickle.dumps(IMAGES)), "not a readable .npz"),
        (
            lambda p: np.savez(p, images=IMAGES, test_images=IMAGES, test_labels=LABELS),
            "images would be left out",
        ),
        (write_bomb, "over the limit of 32 GiB"),
    ],
)
def test_a_bad_npz_file_is_named_with_its_cause(write, cause):
    write("bad.npz")
    status, _, errors = command("run", "--data", "bad.npz")
    assert status == 2
    assert "bad.npz" in errors
    assert cause in errors


def test_an_npz_file_is_read_as_it_is_in_either_memory_order():
    source = np.load(write_npz("c.npz"))
    np.savez_compressed(
        "f.npz", images=np.asfortranarray(source["images"]), labels=source["labels"]
    )
    for name in ("c.npz", "f.npz"):
        assert np.array_equal(
            split_of(data=name).clients["c00"]["train"].cache.pixels, source["images"]
        )
