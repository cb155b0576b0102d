"""Data sets known by name, each read through the package that publishes it."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path

import numpy as np
from filelock import FileLock

from fl_sim.data.decoding.slices import Slicing
from fl_sim.data.partitions.samples import TEST, TRAIN, UNDECIDED
from fl_sim.data.sources.label_reader import LabelReader
from fl_sim.data.sources.listing import Listing, Source
from fl_sim.data.sources.npz import npz_source
from fl_sim.io.files import PARTIAL_SUFFIX
from fl_sim.utils.errors import InputError, suggestion

Parts = dict[int, tuple[np.ndarray, np.ndarray]]
"""The images and the labels of each split."""

_MEDMNIST_TASKS = {"multi-label, binary-class": "multi-label"}


def named_source(name: str, root: Path, reader: LabelReader, slicing: Slicing) -> Source:
    if "mnist" in name:
        return _medmnist(name, root, reader, slicing)
    _require_task(name, "single-label", reader)
    return _source(name, _digits if name == "digits" else lambda: _cifar(name, root))


def _source(stamp: str, load: Callable[[], tuple[list[str], Parts]]) -> Source:
    def read() -> tuple[Listing, Iterator[np.ndarray]]:
        classes, parts = load()
        labels = [np.ravel(labels) for _, labels in parts.values()]
        splits = np.repeat(list(parts), [len(part) for part in labels])
        chunks = (images.reshape(*images.shape[:3], -1) for images, _ in parts.values())
        return Listing(classes, np.concatenate(labels), splits), chunks

    return Source(stamp, read, official_splits=True)


@contextmanager
def _downloading(name: str, root: Path) -> Iterator[None]:
    try:
        root.mkdir(parents=True, exist_ok=True)
        yield
    except (OSError, RuntimeError, EOFError, HTTPException) as error:
        cause = str(error.__context__ or error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is missing or incomplete in {root}, and cannot be downloaded ({cause}).\n"
            "Try again, put its official file there, or point `data-root` to it."
        ) from error


def _digits() -> tuple[list[str], Parts]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images * (255 / 16)).round().astype(np.uint8)
    return [str(digit) for digit in digits.target_names], {UNDECIDED: (images, digits.target)}


def _cifar(name: str, root: Path) -> tuple[list[str], Parts]:
    from torchvision.datasets import CIFAR10, CIFAR100

    loader = CIFAR100 if name == "cifar100" else CIFAR10
    with _downloading(name, root):
        sets = {split: loader(root, train=split == TRAIN, download=True) for split in (TRAIN, TEST)}
    return sets[TRAIN].classes, {
        split: (dataset.data, np.array(dataset.targets)) for split, dataset in sets.items()
    }


def _medmnist(name: str, root: Path, reader: LabelReader, slicing: Slicing) -> Source:
    """Open a set such as `bloodmnist`, or `bloodmnist_224` for a larger image size."""
    from medmnist import INFO

    family, _, size = name.partition("_")
    if family not in INFO:
        raise InputError(f"unknown MedMNIST set '{family}'. {suggestion(family, INFO)}")
    info = INFO[family]
    size_suffix = f"_{size}" if size not in ("", "28") else ""
    if f"url{size_suffix}" not in info:
        sizes = [key.removeprefix("url_") for key in info if key.startswith("url_")]
        raise InputError(f"{family} has no size {size}. {suggestion('', ['28', *sizes])}")
    _require_task(name, _MEDMNIST_TASKS.get(info["task"], "single-label"), reader)
    file = root / f"{family}{size_suffix}.npz"
    if not zipfile.is_zipfile(file):  # absent, or partly downloaded
        with _downloading(name, root), FileLock(file.with_suffix(".lock")):
            _download(info[f"url{size_suffix}"], file, info[f"MD5{size_suffix}"])
    return npz_source(file, reader, slicing, list(info["label"].values()))


def _download(url: str, file: Path, md5: str) -> None:
    """Download to a temporary name, so that the file appears only when it is complete."""
    from torchvision.datasets.utils import download_url

    if not zipfile.is_zipfile(file):  # unless another run fetched it meanwhile
        partial = file.name + PARTIAL_SUFFIX
        download_url(url, file.parent, partial, md5)
        file.with_name(partial).replace(file)


def _require_task(name: str, task: str, reader: LabelReader) -> None:
    if reader.name != task:
        raise InputError(f"{name} is {task}. Give `--task {task}`.")
