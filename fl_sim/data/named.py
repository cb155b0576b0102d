"""Data sets known by name, each read through the package that publishes it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fl_sim.basics.errors import InputError, suggestion
from fl_sim.data.listing import Listing, Source, file_stamp
from fl_sim.data.npz import check_npz
from fl_sim.data.partitions.samples import SPLIT_NAMES, TEST, TRAIN, UNDECIDED

Parts = dict[int, tuple[np.ndarray, np.ndarray]]
"""Images and labels, by split."""


def named_source(name: str, root: Path) -> Source:
    if name == "digits":
        return _source(name, _digits)
    if name.startswith("cifar"):
        return _source(name, lambda: _cifar(name, root))
    file = root / f"{name}.npz"
    if not file.is_file():
        _medmnist(name, root)  # downloads it, so that it can be stamped
    return _source(file_stamp(file), lambda: _medmnist(name, root))


def _source(stamp: str, load: Callable[[], tuple[list[str], Parts]]) -> Source:
    def read() -> tuple[Listing, Iterator[np.ndarray]]:
        classes, parts = load()
        labels = [np.ravel(labels) for _, labels in parts.values()]
        splits = np.repeat(list(parts), [len(part) for part in labels])
        chunks = (images.reshape(*images.shape[:3], -1) for images, _ in parts.values())
        return Listing(classes, np.concatenate(labels), splits), chunks

    return Source(stamp, read, official_splits=True)


@contextmanager
def _fetching(name: str, root: Path) -> Iterator[None]:
    try:
        root.mkdir(parents=True, exist_ok=True)
        yield
    except (OSError, RuntimeError) as error:
        cause = str(error.__context__ or error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not in {root}, and cannot be downloaded ({cause}).\n"
            "Put its official file there, or point `data-root` to it."
        ) from error


def _digits() -> tuple[list[str], Parts]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images * (255 / 16)).round().astype(np.uint8)
    return [str(digit) for digit in digits.target_names], {UNDECIDED: (images, digits.target)}


def _cifar(name: str, root: Path) -> tuple[list[str], Parts]:
    from torchvision.datasets import CIFAR10, CIFAR100

    loader = CIFAR100 if name == "cifar100" else CIFAR10
    with _fetching(name, root):
        sets = {side: loader(root, train=side == TRAIN, download=True) for side in (TRAIN, TEST)}
    return sets[TRAIN].classes, {
        side: (one.data, np.array(one.targets)) for side, one in sets.items()
    }


def _medmnist(name: str, root: Path) -> tuple[list[str], Parts]:
    import medmnist

    if name not in medmnist.INFO:
        raise InputError(f"unknown MedMNIST set '{name}'. {suggestion(name, medmnist.INFO)}")
    info, file = medmnist.INFO[name], root / f"{name}.npz"
    if name.endswith("3d") or "multi-label" in info["task"]:
        kind = "holds 3D volumes" if name.endswith("3d") else "is multi-label"
        raise InputError(f"{name} {kind}. Only the single-label 2D MedMNIST sets are supported.")
    if file.is_file():
        check_npz(file)
    loader = getattr(medmnist, info["python_class"])
    try:
        with _fetching(name, root):
            sets = [
                loader(split, root=str(root), download=not file.is_file()) for split in SPLIT_NAMES
            ]
    except KeyError as error:
        raise InputError(f"{file} is not the MedMNIST file: {error.args[0]}.") from error
    if max(one.labels.max() for one in sets) >= len(info["label"]):
        raise InputError(f"{file} has more classes than the {len(info['label'])} of {name}.")
    return list(info["label"].values()), {
        side: (one.imgs, one.labels) for side, one in enumerate(sets)
    }
