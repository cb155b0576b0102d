"""Say which images of which cache each client holds, and record that in a file."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from fl_sim.data.cache import ImageCache
from fl_sim.data.partitions.samples import ClientSplit
from fl_sim.io.tensors import load_tensors, save_tensors
from fl_sim.protocol.plan import POOL, SERVER, SplitSizes
from fl_sim.settings.fields import Settings
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.names import name_key
from fl_sim.utils.seeds import digest


@dataclass(frozen=True)
class Selection:
    """A selection is some of a cache's images, such as one client's training split."""

    cache: ImageCache
    indices: np.ndarray
    stated: SplitSizes | None = None
    """Under a site's privacy limit, these are the sizes that the server knows and training uses."""
    blocks: tuple[np.ndarray, ...] = ()
    """If given, the larger sets of images whose cached features hold these images' too."""

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def is_isolated(self) -> bool:
        """Say whether a network must take these images one at a time.

        A batch's size and order change the last bits of each image's output. Crafted weights can
        magnify those bits, so that one more patient would change every other's contribution.
        """
        return self.stated is not None

    def labels(self, classes: Sequence[str]) -> np.ndarray:
        """Give each image its label's position in `classes`, or -1.

        Classes are matched by name, so a class that this source lacks shifts no label.
        """
        codes = label_codes(tuple(classes), tuple(self.cache.classes))
        labels: np.ndarray = codes[self.cache.labels[self.indices]]
        return labels

    def label_matrix(self, classes: Sequence[str]) -> np.ndarray:
        """Return the 0/1 labels of multi-label images, shaped (images, classes)."""
        assert self.cache.label_matrix is not None
        label_matrix = np.zeros((len(self), len(classes)), np.uint8)
        codes = label_codes(tuple(classes), tuple(self.cache.classes))
        label_matrix[:, codes] = self.cache.label_matrix[self.indices]
        return label_matrix

    def mask(
        self, image: int, classes: Sequence[str], size: tuple[int, int] | None = None
    ) -> np.ndarray:
        """Give each pixel of one of the cache's images its position in `classes`."""
        masks = self.cache.masks
        assert masks is not None
        codes = label_codes(tuple(classes), tuple(self.cache.classes)).astype(np.uint8)
        return np.asarray(codes[masks.resized(image, size) if size else masks[image]])

    def images(self) -> tuple[np.ndarray, np.ndarray]:
        """List the examples' images by their numbers in the cache, and each one's example here."""
        starts = self.cache.starts[self.indices]
        sizes = self.cache.starts[self.indices + 1] - starts
        owners = np.repeat(np.arange(len(self)), sizes)
        return starts[owners] + np.arange(len(owners)) - (sizes.cumsum() - sizes)[owners], owners

    def of_each_class(self, classes: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """List every pair of an image's index and one of `classes` that it has."""
        if self.cache.label_matrix is None:
            labels = self.labels(classes)
            return self.indices[labels >= 0], labels[labels >= 0]
        rows, labels = self.label_matrix(classes).nonzero()
        return self.indices[rows], labels

    def patients(self) -> np.ndarray:
        """Give each image a number that its `group` shares, and no other image in the cache."""
        if "group" not in self.cache.columns:
            return np.array(self.indices)
        numbers: np.ndarray = self.cache.group_numbers[self.indices]
        return numbers

    def independent_units(self) -> np.ndarray:
        """Number the images for confidence intervals: a patient's, and copies, count as one."""
        if self.is_isolated:  # a site's limit counts each patient by itself
            return self.patients()
        return np.asarray(self.cache.independent_units[self.indices])

    def fingerprint(self) -> str:
        """Hash the images and their labels, in order, regardless of where they are stored."""
        content = np.stack([self.cache.digests[self.indices], self.cache.labels[self.indices]])
        if self.cache.label_matrix is not None:
            content = np.vstack([content, self.cache.label_matrix[self.indices].T])
        if self.cache.masks:
            content = np.vstack([content, self.cache.masks.digests[self.indices]])
        return hashlib.sha256(content.tobytes()).hexdigest()[:16]


def are_class_numbers(classes: Sequence[str], source_classes: Sequence[str]) -> bool:
    """Say whether a source's labels are numbers, which `classes` names in order from 0."""
    are_numbers = all(name.isdecimal() and len(name) < 9 for name in source_classes)
    is_one_to_one = are_numbers and len(set(map(int, source_classes))) == len(source_classes)
    return is_one_to_one and not any(map(str.isdecimal, classes))


@lru_cache(maxsize=8)
def label_codes(classes: tuple[str, ...], source_classes: tuple[str, ...]) -> np.ndarray:
    """Give each of a source's own classes its label among `classes`, or -1."""
    if are_class_numbers(classes, source_classes):
        return np.array([int(name) if int(name) < len(classes) else -1 for name in source_classes])
    code = {name_key(name): label for label, name in enumerate(classes)}
    return np.array([code.get(name_key(name), -1) for name in source_classes])


def unknown_classes(
    source_classes: Sequence[str], classes: Sequence[str], declared: bool
) -> list[str]:
    """List a source's classes that are not among `classes`.

    Only `classes` that a user has `declared` can name numbers: any other order is arbitrary.
    """
    if declared and are_class_numbers(classes, source_classes):
        return [name for name in source_classes if int(name) >= len(classes)]
    known = set(map(name_key, classes))
    return [name for name in source_classes if name_key(name) not in known]


def require_known_classes(
    images: ImageCache, classes: Sequence[str], origin: str, settings: Settings
) -> None:
    unknown = unknown_classes(images.classes, classes, bool(settings.classes))
    if not unknown:
        return
    remedy = "Rename it, or add it to `classes`."
    if are_class_numbers(classes, images.classes):
        remedy = f"`classes` names numbers in order from 0. {remedy}"
    raise InputError(
        f"{origin} has the class '{unknown[0]}', which the run lacks ({listing(classes)}).\n"
        + remedy
    )


ClientData = dict[str, Selection]
"""One client's images by split: train, val and test."""


def select(cache: ImageCache, split: ClientSplit) -> ClientData:
    return {name: Selection(cache, indices) for name, indices in split.parts().items()}


def whole(data: ClientData) -> Selection:
    """Join the splits of one client."""
    return Selection(data["train"].cache, np.concatenate([part.indices for part in data.values()]))


def count(data: ClientData, classes: Sequence[str] = ()) -> SplitSizes:
    """Count the images of each split and, if `classes` are given, of each class."""
    sizes = {f"n_{split}": len(selection) for split, selection in data.items()}
    labels = [np.empty(0, np.int64)]
    if classes:
        labels += [images.of_each_class(classes)[1] for images in data.values() if len(images)]
    values, counts = np.unique(np.concatenate(labels), return_counts=True)
    class_counts = dict(zip(values.tolist(), counts.tolist(), strict=True))
    return SplitSizes.model_validate({**sizes, "class_counts": class_counts})


def training_patients(data: ClientData) -> int:
    """Count the patients in the training split, or return 0 if the data has no `group`."""
    if "group" not in data["train"].cache.columns:
        return 0
    return len(np.unique(data["train"].patients()))


def count_for(data: ClientData, settings: Settings, classes: Sequence[str] = ()) -> SplitSizes:
    """Count the images, and under differential privacy the training patients too."""
    patients = training_patients(data) if settings.epsilon else 0
    return count(data, classes).model_copy(update={"n_patients": patients})


def save_selections(path: Path, clients: dict[str, ClientData]) -> None:
    """Store all the indices in one array, with each split's cache and its span of that array."""
    cache_numbers: dict[str, int] = {}
    spans: dict[str, dict[str, list[int]]] = {name: {} for name in clients}
    indices = [np.empty(0, np.int64)]
    start = 0
    for name, data in clients.items():
        for split, selection in data.items():
            cache = cache_numbers.setdefault(str(selection.cache.folder), len(cache_numbers))
            spans[name][split] = [cache, start, start + len(selection)]
            indices.append(selection.indices)
            start += len(selection)
    note = {"caches": list(cache_numbers), "spans": spans}
    save_tensors(path, {"indices": np.concatenate(indices)}, note)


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
    """Pool the simulated clients' training and validation images, in the cache's own order."""
    cache = next(iter(clients.values()))["train"].cache
    pool = {}
    for split in ("train", "val"):
        indices = np.concatenate([data[split].indices for data in clients.values()])
        pool[split] = Selection(cache, np.sort(indices))
    return pool


def sharing_features(parties: dict[str, ClientData]) -> dict[str, ClientData]:
    """Have every fold of a cross-validation read the same cached features.

    A batch can change the last bits of its features, so each client's are computed in one order.
    """
    blocks = {}
    for name, data in parties.items():
        if name not in (POOL, SERVER):
            images = whole(data)
            blocks[name] = images.indices[
                np.lexsort((images.indices, images.cache.digests[images.indices]))
            ]

    def shared(name: str, selection: Selection) -> Selection:
        own = tuple(blocks.values()) if name == POOL else (blocks[name],)
        return replace(selection, blocks=own)

    return {
        name: data if name == SERVER else {split: shared(name, one) for split, one in data.items()}
        for name, data in parties.items()
    }


def for_evaluation(everyone: dict[str, ClientData], party: str) -> ClientData:
    """Return a party's data. Under `scope` pooled, it fine-tunes on the pool's training images."""
    data = dict(everyone[party])
    if POOL in everyone:
        data["train"] = everyone[POOL]["train"]
    return data


def fingerprint(data: ClientData) -> str:
    """Hash a client's splits, by which a resumed run or a site shows that it has the same."""
    return digest(
        {split: selection.fingerprint() for split, selection in data.items() if len(selection)}
    )
