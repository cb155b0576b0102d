"""A host program's Dataset, copied to files: Flower runs each message in a new process."""

import csv
import io
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fl_sim.basics.errors import InputError
from fl_sim.basics.files import writing
from fl_sim.data.decoding import UnreadableImageError, from_memory


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """A Dataset's own transforms may draw from the host's generators."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def copy_dataset(dataset: Any, classes: Sequence[str] | None, folder: Path, bit_depth: int) -> Path:
    """Write lossless images, and return their manifest. Unchanged files are left alone."""
    classes = classes if classes is not None else getattr(dataset, "classes", None)
    if not hasattr(dataset, "__len__") or not len(dataset):
        raise InputError("the Dataset must have a length, and at least one image.")
    rows = [("path", "label")]
    with _random_state_kept(), writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for index in range(len(dataset)):
            item = dataset[index]
            try:
                if not isinstance(item, tuple | list) or len(item) != 2:
                    raise UnreadableImageError("it is not a pair of an image and a label")
                from_memory(item[0], bit_depth).image.save(
                    png := io.BytesIO(), "PNG", compress_level=1
                )
                rows.append((f"{index}.png", _class_name(item[1], classes)))
            except UnreadableImageError as error:
                raise InputError(f"item {index} of the Dataset: {error}.") from error
            _write_if_changed(folder / rows[-1][0], png.getvalue())
        for stale in set(folder.glob("*.png")) - {folder / name for name, _ in rows}:
            stale.unlink()
        csv.writer(manifest := io.StringIO()).writerows(rows)
        _write_if_changed(folder / "manifest.csv", manifest.getvalue().encode())
    return folder / "manifest.csv"


def _class_name(label: Any, classes: Sequence[str] | None) -> str:
    if isinstance(label, str):
        return label
    if classes is None:
        raise UnreadableImageError(
            "its label is a number, and sites match classes by name: pass `classes`"
        )
    number = np.asarray(label).ravel()
    if number.size != 1 or number[0] not in range(len(classes)):
        raise UnreadableImageError(
            f"its label {label!r} is not the index of one of the {len(classes)} classes"
        )
    return str(classes[int(number[0])])


def _write_if_changed(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        path.write_bytes(content)
