"""Copies of one image in a split, which make its scores look better or surer than they are."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fl_sim.data.selections import ClientData
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import listing

_SEE = "`fl-sim data` lists them."


class _Images(NamedTuple):
    """All the parties' images together. Each array has one entry for each image."""

    cache_index: np.ndarray
    part: np.ndarray
    """The number of the image's party and split, in `Duplicates._parts`."""
    in_main_cache: np.ndarray
    is_test: np.ndarray
    is_train: np.ndarray
    label: np.ndarray
    exact: np.ndarray
    """An id that exact copies share."""
    near: np.ndarray
    """An id that near copies share."""


@dataclass(frozen=True)
class Duplicates:
    """A search for exact and near copies among all the parties' images."""

    parties: Mapping[str, ClientData]

    @cached_property
    def leaked(self) -> np.ndarray:
        """The test images that have an exact or near copy among anyone's other images."""
        images = self._images
        others = ~images.is_test
        is_seen = _has_copy(images.exact, others) | _has_copy(images.near, others)
        return np.asarray(images.cache_index[images.is_test & is_seen])

    def diagnostics(self) -> list[Diagnostic]:
        """Warn of each kind of copy that there is."""
        texts = {
            "duplicates": self._describe_across_splits(),
            "near-copies": self._describe_near_copies(),
            "conflicting-labels": self._describe_conflicts(),
            "repeats": self._describe_repeats(),
        }
        return [Diagnostic.warning(code, f"{text} {_SEE}") for code, text in texts.items() if text]

    def lines(self) -> list[str]:
        """Describe each set of copies that a diagnostic is about."""
        images = self._images
        repeated = np.flatnonzero(np.bincount(images.exact) > 1)
        conflicting = set(self._conflicting.tolist())
        exact_lines = [
            f"{text}, under different labels" if number in conflicting else text
            for number, text in self._list_members(images.exact, repeated).items()
        ]
        across_train = _ids_that_vary(images.near, images.is_train)
        near = np.intersect1d(across_train, _ids_that_vary(images.near, images.exact))
        near_lines = [f"{text}, nearly" for text in self._list_members(images.near, near).values()]
        return sorted(exact_lines) + sorted(near_lines)

    @cached_property
    def _parts(self) -> list[tuple[str, str]]:
        """Each party and split that has images."""
        return [
            (name, split)
            for name, data in self.parties.items()
            for split, selection in data.items()
            if len(selection)
        ]

    @cached_property
    def _images(self) -> _Images:
        selections = [self.parties[name][split] for name, split in self._parts]
        cache = selections[0].cache
        indices = np.concatenate([selection.indices for selection in selections])
        part = np.repeat(np.arange(len(selections)), list(map(len, selections)))
        splits = np.array([split for _, split in self._parts])[part]
        digests = [selection.cache.digests[selection.indices] for selection in selections]
        # Near copies are known only within one cache, and `server-data` can have its own.
        in_main_cache = np.array([selection.cache == cache for selection in selections])[part]
        main_indices = np.where(in_main_cache, indices, 0)
        unique_ids = len(cache.labels) + np.arange(len(indices))
        return _Images(
            cache_index=indices,
            part=part,
            in_main_cache=in_main_cache,
            is_test=splits == "test",
            is_train=splits == "train",
            label=np.where(in_main_cache, cache.labels[main_indices], -1),
            exact=np.unique(np.concatenate(digests), return_inverse=True)[1],
            near=np.where(in_main_cache, cache.copies[main_indices], unique_ids),
        )

    @cached_property
    def _conflicting(self) -> np.ndarray:
        """The ids of the exact copies that have different labels."""
        images = self._images
        known = images.in_main_cache
        return _ids_that_vary(images.exact[known], images.label[known])

    def _describe_across_splits(self) -> str:
        count = len(_ids_that_vary(self._images.exact, self._images.part))
        if not count:
            return ""
        subject = "image has" if count == 1 else "images have"
        return f"{count} {subject} duplicates in other splits or clients, which inflates scores."

    def _describe_near_copies(self) -> str:
        images = self._images
        near = _has_copy(images.near, images.is_train) & ~_has_copy(images.exact, images.is_train)
        counts = {
            "test": (near & images.is_test).sum(),
            "validation": (near & ~images.is_test).sum(),
        }
        which = " and ".join(f"{count:,} {split}" for split, count in counts.items() if count)
        if not which:
            return ""
        return (
            f"{which} images have near copies in train, such as recompressed or mirrored ones, "
            "which inflates the scores."
        )

    def _describe_conflicts(self) -> str:
        count = len(self._conflicting)
        if not count:
            return ""
        subject = "image is" if count == 1 else "images are"
        return f"{count:,} {subject} stored under two or more labels."

    def _describe_repeats(self) -> str:
        pairs = self._images.exact * len(self._parts) + self._images.part
        count = len(pairs) - len(np.unique(pairs))
        if not count:
            return ""
        return (
            f"{count:,} of the {len(pairs):,} images repeat another in the same split. They "
            "weigh more in training and in the scores, but intervals count them once."
        )

    def _list_members(self, ids: np.ndarray, wanted: np.ndarray) -> dict[int, str]:
        """Name the images that have each wanted id, with their parties and splits."""
        members: dict[int, list[str]] = {}
        for row in np.flatnonzero(np.isin(ids, wanted)).tolist():
            name, split = self._parts[self._images.part[row]]
            path = self.parties[name][split].cache.describe(self._images.cache_index[row])
            members.setdefault(int(ids[row]), []).append(f"{path} ({name or 'server'}, {split})")
        return {number: listing(names, most=4) for number, names in members.items()}


def _has_copy(ids: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Flag the images that share an id with one of the flagged images `among`."""
    return np.isin(ids, ids[among])


def _ids_that_vary(ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    """List the ids whose images have more than one value."""
    order = np.lexsort((values, ids))
    ids, values = ids[order], values[order]
    varies = (ids[1:] == ids[:-1]) & (values[1:] != values[:-1])
    return np.unique(ids[1:][varies])
