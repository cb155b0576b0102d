"""A host program's Dataset, copied to files because the clients run in other processes."""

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

from fl_sim.data.decoding.decoded import UnreadableImageError
from fl_sim.data.decoding.grey_levels import IntensityScaling
from fl_sim.data.decoding.images import from_memory
from fl_sim.data.partitions.samples import split_code
from fl_sim.io.files import restrict_to_owner, writing
from fl_sim.settings.fields import RawSettings, Settings
from fl_sim.utils import limits
from fl_sim.utils.errors import InputError
from fl_sim.utils.names import file_name

_READ_TWICE = 16  # enough to notice a random flip


@contextmanager
def _preserve_random_state() -> Iterator[None]:
    """Restore the host's random generators, from which a Dataset's transforms may draw."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def copy_dataset(
    dataset: Any, classes: Sequence[str] | None, folder: Path, scaling: IntensityScaling
) -> Path:
    """Write a site's Dataset as PNG files and a manifest, and leave unchanged files alone."""
    classes = classes if classes is not None else _own_classes(dataset)
    rows = [("path", "label")]
    restrict_to_owner(folder)
    with writing(folder):
        for index, (png, label) in enumerate(_items(dataset, "the Dataset", classes, scaling)):
            name = f"{index}.png"
            rows.append((name, label))
            _write_if_changed(folder / name, png)
        for stale in set(folder.glob("*.png")) - {folder / name for name, _ in rows}:
            stale.unlink()
        _write_if_changed(folder / "manifest.csv", _manifest(rows))
    return folder / "manifest.csv"


def stored_for_simulation(data: Any, settings: Settings) -> RawSettings:
    """Store a Dataset, or a mapping of them, and return the settings that stand for it."""
    datasets = _by_client_and_split(data)
    classes = {key: settings.classes or _own_classes(dataset) for key, dataset in datasets.items()}
    if any(classes.values()) and not all(classes.values()):
        raise InputError("only some of the Datasets name their classes. Pass `classes` for all.")
    root = settings.cache_folder / "datasets"
    rows = [("path", "label", "client", "domain", "split")]
    with writing(root):
        for (client, split), dataset in datasets.items():
            name = " ".join(filter(None, (client, split)))
            folder = root / file_name(name or "images")
            restrict_to_owner(folder)
            what = f"the Dataset of '{name}'" if name else "the Dataset"
            names = classes[client, split] or ()
            items = _items(dataset, what, names, IntensityScaling.of(settings), _to_uint8)
            for index, (png, label) in enumerate(items):
                # Named by content, so that the same data resumes and no run's files are replaced.
                file = folder / f"{index}-{_hash(png)}.png"
                _write_if_changed(file, png)
                rows.append((file.relative_to(root).as_posix(), label, client, client, split))
        manifest = _manifest(rows)
        path = root / f"dataset-{_hash(manifest)}.csv"
        _write_if_changed(path, manifest)
    stored: RawSettings = {"data": str(path)}
    first, *others = set(classes.values())
    if first and not others:
        stored["classes"] = first  # in their order, so that a logit's index is the label
    return stored


def _by_client_and_split(data: Any) -> dict[tuple[str, str], Any]:
    """Key each Dataset by its client and its split. Either is "" if the data does not say."""
    clients = {"": data}
    if isinstance(data, Mapping) and all(split_code(str(key)) is None for key in data):
        clients = {str(name).strip(): value for name, value in data.items()}
        if not data or "" in clients or len(clients) < len(data):
            raise InputError(
                "a mapping of Datasets needs at least one client, and a name for each."
            )
    parts = {}
    for client, value in clients.items():
        by_split = value if isinstance(value, Mapping) and value else {"": value}
        for split, dataset in by_split.items():
            parts[client, str(split)] = dataset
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
    scaling: IntensityScaling,
    convert: Callable[[Any], Any] = lambda image: image,
) -> Iterator[tuple[bytes, str]]:
    """Yield each image as the bytes of a PNG file, with the name of its class."""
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
            png = io.BytesIO()
            image.save(png, "PNG", compress_level=1)
            return png.getvalue(), _class_name(item[1], classes)
        except UnreadableImageError as error:
            raise InputError(f"item {index} of {what}: {error}.") from error

    first: list[tuple[bytes, str]] = []
    with _preserve_random_state():
        for index in range(len(dataset)):
            item = read(index)
            yield item
            if index < _READ_TWICE:
                first.append(item)
        is_random = any(read(index) != item for index, item in enumerate(first))
    if is_random:
        logging.getLogger("fl_sim").warning(
            "%s gives another image each time that an item is read. One draw is stored, and used "
            "for training and testing alike. Take out its random transforms, and set `augment`.",
            what,
        )


def _to_uint8(image: Any) -> Any:
    """Undo torchvision's ToTensor, which scales pixels to floats from 0 to 1."""
    if isinstance(image, Image.Image):
        return image
    pixels = np.asarray(image)
    if pixels.dtype.kind != "f":
        return image
    if not (pixels.size and pixels.min() >= 0 and pixels.max() <= 1):
        raise UnreadableImageError(
            "its values are not from 0 to 1; leave normalizing to the settings `mean` and `std`"
        )
    return np.rint(255 * pixels).astype(np.uint8)


def _manifest(rows: Sequence[Sequence[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _class_name(label: Any, classes: Sequence[str] | None) -> str:
    """Name a label's class. If `classes` is empty, a number is its own name."""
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
