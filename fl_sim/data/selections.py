"""Which images of which cache each client holds, and the file that records it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from fl_sim.data.cache import ImageCache
from fl_sim.data.partitions.samples import ClientSplit
from fl_sim.io.tensors import load_tensors, save_tensors
from fl_sim.protocol.plan import POOL, SplitSizes
from fl_sim.settings.fields import Settings
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.names import name_key


@dataclass(frozen=True)
class Selection:
    cache: ImageCache
    indices: np.ndarray
    stated: SplitSizes | None = None
    """Under a site's privacy limit, the sizes that the server knows. Training goes by those."""

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def is_isolated(self) -> bool:
        """Whether a network must take these images one at a time.

        A batch's size and order change the last bits of each image's output. Crafted weights can
        magnify those bits, so that one more patient would change every other's contribution.
        """
        return self.stated is not None

    def labels(self, classes: Sequence[str]) -> np.ndarray:
        """Matched by name, so that a class that this source lacks shifts no label."""
        codes = label_codes(tuple(classes), tuple(self.cache.classes))
        labels: np.ndarray = codes[self.cache.labels[self.indices]]
        return labels

    def label_matrix(self, classes: Sequence[str]) -> np.ndarray:
        """Of multi-label images: ones and zeros, shaped (images, classes)."""
        assert self.cache.label_matrix is not None
        label_matrix = np.zeros((len(self), len(classes)), np.uint8)
        codes = label_codes(tuple(classes), tuple(self.cache.classes))
        label_matrix[:, codes] = self.cache.label_matrix[self.indices]
        return label_matrix

    def of_each_class(self, classes: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """List every pair of an image's index and one of `classes` that it has."""
        if self.cache.label_matrix is None:
            labels = self.labels(classes)
            return self.indices[labels >= 0], labels[labels >= 0]
        rows, labels = self.label_matrix(classes).nonzero()
        return self.indices[rows], labels

    def patients(self) -> np.ndarray:
        """For each image, a number that those of its `group` share, and no others in the cache."""
        if "group" not in self.cache.columns:
            return np.array(self.indices)
        numbers: np.ndarray = self.cache.group_numbers[self.indices]
        return numbers

    def independent_units(self) -> np.ndarray:
        """Number the images as intervals must count them: a patient's, and copies, as one."""
        if self.is_isolated:  # a site's limit counts each patient by itself
            return self.patients()
        return np.asarray(self.cache.independent_units[self.indices])

    def fingerprint(self) -> str:
        """Of the images and their labels, in order, wherever they are stored."""
        content = np.stack([self.cache.digests[self.indices], self.cache.labels[self.indices]])
        if self.cache.label_matrix is not None:
            content = np.vstack([content, self.cache.label_matrix[self.indices].T])
        return hashlib.sha256(content.tobytes()).hexdigest()[:16]


def are_numbers_for(classes: Sequence[str], own: Sequence[str]) -> bool:
    """Whether a source's labels are numbers, which `classes` names in order from 0."""
    numbers = [name.isdecimal() and len(name) < 9 for name in own]
    is_one_to_one = all(numbers) and len(set(map(int, own))) == len(own)
    return is_one_to_one and not any(map(str.isdecimal, classes))


@lru_cache(maxsize=8)
def label_codes(classes: tuple[str, ...], own: tuple[str, ...]) -> np.ndarray:
    """Give each of a source's own classes its label among `classes`, or -1."""
    if are_numbers_for(classes, own):
        return np.array([int(name) if int(name) < len(classes) else -1 for name in own])
    code = {name_key(name): label for label, name in enumerate(classes)}
    return np.array([code.get(name_key(name), -1) for name in own])


def unknown_classes(own: Sequence[str], classes: Sequence[str], declared: bool) -> list[str]:
    """Only `classes` that a user listed can name numbers: the order of those found is chance."""
    if declared and are_numbers_for(classes, own):
        return [name for name in own if int(name) >= len(classes)]
    known = set(map(name_key, classes))
    return [name for name in own if name_key(name) not in known]


def require_known_classes(
    images: ImageCache, classes: Sequence[str], origin: str, settings: Settings
) -> None:
    if unknown := unknown_classes(images.classes, classes, bool(settings.classes)):
        by_number = are_numbers_for(classes, images.classes)
        raise InputError(
            f"{origin} has the class '{unknown[0]}', which the run lacks ({listing(classes)}).\n"
            + "`classes` names numbers in order from 0. " * by_number
            + "Rename it, or add it to `classes`."
        )


ClientData = dict[str, Selection]
"""By split: train, val and test."""


def select(cache: ImageCache, split: ClientSplit) -> ClientData:
    return {name: Selection(cache, indices) for name, indices in split.parts().items()}


def count(data: ClientData, classes: Sequence[str] = ()) -> SplitSizes:
    """With `classes`, it also counts each class."""
    sizes = {f"n_{split}": len(selection) for split, selection in data.items()}
    labels = [one.of_each_class(classes)[1] for one in data.values() if classes and len(one)]
    values, counts = np.unique(np.concatenate([np.empty(0, np.int64), *labels]), return_counts=True)
    return SplitSizes.model_validate(
        {**sizes, "class_counts": dict(zip(values.tolist(), counts.tolist(), strict=True))}
    )


def training_patients(data: ClientData) -> int:
    """0 if the data has no `group`."""
    return len(np.unique(data["train"].patients())) * ("group" in data["train"].cache.columns)


def count_for(data: ClientData, settings: Settings, classes: Sequence[str] = ()) -> SplitSizes:
    patients = training_patients(data) if settings.epsilon else 0
    return count(data, classes).model_copy(update={"n_patients": patients})


def save_selections(path: Path, clients: dict[str, ClientData]) -> None:
    caches: dict[str, int] = {}
    spans: dict[str, dict[str, list[int]]] = {name: {} for name in clients}
    end = 0
    for name, data in clients.items():
        for split, selection in data.items():
            cache = caches.setdefault(str(selection.cache.folder), len(caches))
            spans[name][split] = [cache, end, end := end + len(selection)]
    indices = np.concatenate(
        [
            np.empty(0, np.int64),
            *(one.indices for data in clients.values() for one in data.values()),
        ]
    )
    save_tensors(path, {"indices": indices}, {"caches": list(caches), "spans": spans})


def load_selections(path: Path) -> dict[str, ClientData]:
    tensors, note = load_tensors(path)
    caches = [ImageCache(Path(folder)) for folder in note["caches"]]
    return {
        name: {
            split: Selection(caches[cache], tensors["indices"][start:end])
            for split, (cache, start, end) in spans.items()
        }
        for name, spans in note["spans"].items()
    }


def pool_of(clients: dict[str, ClientData]) -> ClientData:
    """All the simulated clients' training and validation images, in an order that ignores who."""
    cache = next(iter(clients.values()))["train"].cache
    return {
        split: Selection(
            cache, np.sort(np.concatenate([one[split].indices for one in clients.values()]))
        )
        for split in ("train", "val")
    }


def for_evaluation(everyone: dict[str, ClientData], party: str) -> ClientData:
    """Under `scope` pooled, a method that fine-tunes does so on the pool's training images."""
    return everyone[party] | ({"train": everyone[POOL]["train"]} if POOL in everyone else {})
