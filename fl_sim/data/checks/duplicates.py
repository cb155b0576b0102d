"""Copies of one image in a split, which make its scores look better or surer than they are."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fl_sim.data.selections import ClientData
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import listing

_SEE = "`fl-sim data` lists them."


@dataclass(frozen=True)
class Duplicates:
    """All the parties' images, in one row each."""

    parties: Mapping[str, ClientData]

    @cached_property
    def _places(self) -> list[tuple[str, str]]:
        held = self.parties.items()
        return [(name, split) for name, data in held for split, one in data.items() if len(one)]

    @cached_property
    def _rows(self) -> dict[str, np.ndarray]:
        selections = [self.parties[name][split] for name, split in self._places]
        cache = selections[0].cache
        indices = np.concatenate([one.indices for one in selections])
        place = np.repeat(np.arange(len(selections)), list(map(len, selections)))
        # Near copies are known within one cache, and `server-data` can have its own.
        is_main = np.array([one.cache == cache for one in selections])[place]
        main = np.where(is_main, indices, 0)
        digests = np.concatenate([one.cache.digests[one.indices] for one in selections])
        return {
            "index": indices,
            "place": place,
            "is_main": is_main,
            "is_test": np.array([split == "test" for _, split in self._places])[place],
            "is_train": np.array([split == "train" for _, split in self._places])[place],
            "label": np.where(is_main, cache.labels[main], -1),
            "exact": np.unique(digests, return_inverse=True)[1],
            "near": np.where(is_main, cache.copies[main], len(cache.labels) + np.arange(len(main))),
        }

    @cached_property
    def leaked(self) -> np.ndarray:
        """The test images that have an exact or near copy among anyone's other images."""
        rows = self._rows
        seen = self._has_copy("exact", ~rows["is_test"]) | self._has_copy("near", ~rows["is_test"])
        return np.asarray(rows["index"][rows["is_test"] & seen])

    def diagnostics(self) -> list[Diagnostic]:
        rows, found = self._rows, []
        if across := len(self._varying("exact", "place")):
            text = (
                f"{across} {'image has' if across == 1 else 'images have'} duplicates in other "
                f"splits or clients, which inflates accuracy. {_SEE}"
            )
            found.append(Diagnostic.warning("duplicates", text))
        near = self._has_copy("near", rows["is_train"]) & ~self._has_copy("exact", rows["is_train"])
        counts = {"test": near & rows["is_test"], "validation": near & ~rows["is_test"]}
        if which := [f"{mask.sum():,} {name}" for name, mask in counts.items() if mask.any()]:
            text = (
                f"{' and '.join(which)} images have near copies in train, such as recompressed or "
                f"mirrored ones, which inflates the scores. {_SEE}"
            )
            found.append(Diagnostic.warning("near-copies", text))
        if conflicts := len(self._conflicting):
            subject = "image is" if conflicts == 1 else "images are"
            text = f"{conflicts:,} {subject} stored under two or more labels. {_SEE}"
            found.append(Diagnostic.warning("conflicting-labels", text))
        pairs = rows["exact"] * len(self._places) + rows["place"]
        if repeats := len(pairs) - len(np.unique(pairs)):
            text = (
                f"{repeats:,} of the {len(pairs):,} images repeat another in the same split. They "
                f"weigh more in training and in the scores, but intervals count them once. {_SEE}"
            )
            found.append(Diagnostic.warning("repeats", text))
        return found

    def lines(self) -> list[str]:
        """Describe each set of copies that a diagnostic is about."""
        rows = self._rows
        exact = np.flatnonzero(np.bincount(rows["exact"]) > 1)
        near = np.intersect1d(self._varying("near", "is_train"), self._varying("near", "exact"))
        conflicting = set(self._conflicting.tolist())
        lines = [
            text + (", under different labels" if number in conflicting else "")
            for number, text in self._described("exact", exact).items()
        ]
        return sorted(lines) + sorted(
            f"{text}, nearly" for text in self._described("near", near).values()
        )

    @cached_property
    def _conflicting(self) -> np.ndarray:
        return self._varying("exact", "label", self._rows["is_main"])

    def _has_copy(self, kind: str, among: np.ndarray) -> np.ndarray:
        return np.isin(self._rows[kind], self._rows[kind][among])

    def _varying(self, kind: str, column: str, among: np.ndarray | None = None) -> np.ndarray:
        """List the sets of copies in which a column has more than one value."""
        sets, values = (self._rows[key][... if among is None else among] for key in (kind, column))
        order = np.lexsort((values, sets))
        sets, values = sets[order], values[order]
        return np.unique(sets[1:][(sets[1:] == sets[:-1]) & (values[1:] != values[:-1])])

    def _described(self, kind: str, sets: np.ndarray) -> dict[int, str]:
        rows, members = self._rows, dict[int, list[str]]()
        for at in np.flatnonzero(np.isin(rows[kind], sets)).tolist():
            name, split = self._places[rows["place"][at]]
            path = self.parties[name][split].cache.describe(rows["index"][at])
            members.setdefault(int(rows[kind][at]), []).append(
                f"{path} ({name or 'server'}, {split})"
            )
        return {number: listing(own, most=4) for number, own in members.items()}
