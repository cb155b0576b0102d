"""A host program's Dataset, copied to files: the clients run in other processes."""

import csv
import hashlib
import io
import logging
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset

from fl_sim.data.decoding.grey_levels import Greys, UnreadableImageError
from fl_sim.data.decoding.images import from_memory
from fl_sim.data.partitions.samples import split_code
from fl_sim.io.files import make_private, writing
from fl_sim.settings.fields import RawSettings, Settings
from fl_sim.utils import limits
from fl_sim.utils.errors import InputError
from fl_sim.utils.names import file_name

_READ_TWICE = 16  # enough to notice a random flip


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


def copy_dataset(dataset: Any, classes: Sequence[str] | None, folder: Path, scaling: Greys) -> Path:
    """For a site. Writes lossless images and their manifest, but leaves unchanged files alone."""
    classes = classes if classes is not None else _own_classes(dataset)
    rows = [("path", "label")]
    make_private(folder)
    with writing(folder):
        for index, (png, label) in enumerate(_items(dataset, "the Dataset", classes, scaling)):
            rows.append((f"{index}.png", label))
            _write_if_changed(folder / rows[-1][0], png)
        for stale in set(folder.glob("*.png")) - {folder / name for name, _ in rows}:
            stale.unlink()
        _write_if_changed(folder / "manifest.csv", _manifest(rows))
    return folder / "manifest.csv"


def stored_for_simulation(data: Any, settings: Settings) -> RawSettings:
    """The settings that stand for a Dataset, or for a mapping of clients or splits to Datasets."""
    parts = _by_client_and_split(data)
    own = {place: settings.classes or _own_classes(one) for place, one in parts.items()}
    if any(own.values()) and not all(own.values()):
        raise InputError("only some of the Datasets name their classes. Pass `classes` for all.")
    rows = [("path", "label", "client", "domain", "split")]
    with writing(root := settings.cache_folder / "datasets"):
        for (client, split), dataset in parts.items():
            name = " ".join(filter(None, (client, split)))
            make_private(folder := root / file_name(name or "images"))
            what = f"the Dataset of '{name}'" if name else "the Dataset"
            items = _items(dataset, what, own[client, split] or (), Greys.of(settings), _as_bytes)
            for index, (png, label) in enumerate(items):
                # By content, so that the same data resumes, and no run's files are overwritten.
                _write_if_changed(file := folder / f"{index}-{_hash(png)}.png", png)
                rows.append((file.relative_to(root).as_posix(), label, client, client, split))
        _write_if_changed(path := root / f"dataset-{_hash(_manifest(rows))}.csv", _manifest(rows))
    first, *others = set(own.values())  # in their order, so that a logit's index is the label
    return {"data": str(path)} | ({"classes": first} if first and not others else {})


def _by_client_and_split(data: Any) -> dict[tuple[str, str], Any]:
    """Either is "" where the data does not say."""

    def has_splits(value: Any) -> bool:
        return isinstance(value, Mapping) and any(split_code(str(k)) is not None for k in value)

    is_by_client = isinstance(data, Mapping) and not has_splits(data)
    clients = {str(name).strip(): one for name, one in data.items()} if is_by_client else {"": data}
    if is_by_client and (not data or "" in clients or len(clients) < len(data)):
        raise InputError("a mapping of Datasets needs at least one client, and a name for each.")
    parts = {
        (client, str(split)): one
        for client, held in clients.items()
        for split, one in (held if isinstance(held, Mapping) and held else {"": held}).items()
    }
    if any(split for _, split in parts) and any(split_code(split) is None for _, split in parts):
        raise InputError(
            "give every client one Dataset, or every client a mapping of train, val and test to "
            "Datasets. No client can have one of those three names."
        )
    return parts


def _own_classes(dataset: Any) -> tuple[str, ...] | None:
    if isinstance(dataset, Subset):
        return _own_classes(dataset.dataset)
    classes = getattr(dataset, "classes", None)
    return None if classes is None else tuple(map(str, classes))


def _items(
    dataset: Any,
    what: str,
    classes: Sequence[str] | None,
    scaling: Greys,
    convert: Callable[[Any], Any] = lambda image: image,
) -> Iterator[tuple[bytes, str]]:
    """Each image as a PNG file, and its class's name."""
    if isinstance(dataset, DataLoader | str | os.PathLike):
        raise InputError(f"{what} is a {type(dataset).__name__}. Give a Dataset itself.")
    if not hasattr(dataset, "__len__") or not len(dataset):
        raise InputError(f"{what} must have a length, and at least one image.")

    def read(index: int) -> tuple[bytes, str]:
        item = dataset[index]
        try:
            if not isinstance(item, tuple | list) or len(item) != 2:
                raise UnreadableImageError("it is not a pair of an image and a label")
            image = from_memory(convert(item[0]), scaling).image
            image.save(png := io.BytesIO(), "PNG", compress_level=1)
            return png.getvalue(), _class_name(item[1], classes)
        except UnreadableImageError as error:
            raise InputError(f"item {index} of {what}: {error}.") from error

    first: list[tuple[bytes, str]] = []
    with _random_state_kept():
        for index in range(len(dataset)):
            yield (item := read(index))
            if index < _READ_TWICE:
                first.append(item)
        is_random = any(read(index) != item for index, item in enumerate(first))
    if is_random:
        logging.getLogger("fl_sim").warning(
            "%s gives another image each time that an item is read. One draw is stored, and used "
            "for training and testing alike. Take out its random transforms, and set `augment`.",
            what,
        )


def _as_bytes(image: Any) -> Any:
    """Undoes torchvision's ToTensor."""
    if isinstance(image, Image.Image) or (pixels := np.asarray(image)).dtype.kind != "f":
        return image
    if not (pixels.size and pixels.min() >= 0 and pixels.max() <= 1):
        raise UnreadableImageError(
            "its values are not from 0 to 1; leave normalizing to the settings `mean` and `std`"
        )
    return np.rint(255 * pixels).astype(np.uint8)


def _manifest(rows: Sequence[Sequence[str]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode()


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _class_name(label: Any, classes: Sequence[str] | None) -> str:
    """With `classes` empty, a number is its own name."""
    if isinstance(label, str):
        return label
    if classes is None:
        raise UnreadableImageError(
            "its label is a number, and sites match classes by name: pass `classes`"
        )
    number = np.asarray(label).ravel()
    names = classes or range(limits.CLASSES)
    if number.size != 1 or number.tolist()[0] not in range(len(names)):
        which = f"one of the {len(classes)} classes" if classes else "a class"
        raise UnreadableImageError(f"its label {label!r} is not the index of {which}")
    return str(names[int(number[0])])


def _write_if_changed(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        path.write_bytes(content)
