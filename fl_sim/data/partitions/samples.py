"""Define the input and the output of partitioning, and the codes of the splits."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fl_sim.utils.names import name_key

TRAIN, VAL, TEST, UNDECIDED = 0, 1, 2, -1
SPLIT_NAMES = ("train", "val", "test")
_SPLIT_SPELLINGS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "crossval"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
}


def split_code(spelling: str) -> int | None:
    """Return the code of the split that a word names, or None if it names none."""
    return _SPLIT_SPELLINGS.get(name_key(spelling))


@dataclass(frozen=True)
class Samples:
    """Each array has one entry for each image. A column that the source lacks is None."""

    labels: np.ndarray
    digests: np.ndarray
    splits: np.ndarray
    domains: np.ndarray | None = None
    clients: np.ndarray | None = None
    groups: np.ndarray | None = None
    linked: np.ndarray | None = None
    """For folds: a number that a patient's images and all their copies share."""
    is_earlier: np.ndarray | None = None
    """Whether the image's patient was in an earlier run, whose split `splits` then gives."""

    def with_earlier_splits(self, earlier: np.ndarray | None) -> Self:
        """Keep each earlier patient where they were. A new patient's entry is UNDECIDED."""
        if earlier is None:
            return self
        is_earlier = earlier != UNDECIDED
        splits = np.where(is_earlier, earlier, self.splits)
        return replace(self, splits=splits, is_earlier=is_earlier)

    @cached_property
    def is_new(self) -> np.ndarray:
        return np.ones(len(self.labels), bool) if self.is_earlier is None else ~self.is_earlier

    @cached_property
    def names_test_images(self) -> bool:
        """Say whether the source puts any new patient in the test split."""
        return TEST in self.splits[self.is_new]

    @cached_property
    def _ranks(self) -> np.ndarray:
        return np.argsort(np.lexsort((self.digests, self.labels)))

    def in_order(self, indices: np.ndarray) -> np.ndarray:
        """Sort by label and then content, so that renaming or reordering files changes nothing."""
        return indices[np.argsort(self._ranks[indices])]

    def units(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's unit, and each unit's first image.

        A unit is a set of images that stay together: a group, or else a single image.
        """
        if self.groups is None:
            return np.arange(len(indices)), indices
        _, first, unit = np.unique(self.groups[indices], return_index=True, return_inverse=True)
        by_appearance = np.argsort(first)
        return np.argsort(by_appearance)[unit], indices[first[by_appearance]]


@dataclass(frozen=True)
class ClientSplit:
    """The indices of one client's images in each split."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray

    def parts(self) -> dict[str, np.ndarray]:
        return {"train": self.train, "val": self.val, "test": self.test}

    def everything(self) -> np.ndarray:
        return np.concatenate([self.train, self.val, self.test])


def positions_by_value(keys: np.ndarray) -> dict[str, np.ndarray]:
    """Map each distinct value, as a string, to the positions that have it."""
    order = np.argsort(keys, kind="stable")
    values, starts = np.unique(keys[order], return_index=True)
    return dict(zip(map(str, values), np.split(order, starts[1:]), strict=False))
