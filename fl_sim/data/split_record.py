"""A run's record of which patients were in which split. It stays where the images are.

The image cache cannot tell this later, since it is replaced when the data changes.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from fl_sim.data.cache import ImageCache
from fl_sim.data.partitions.samples import SPLIT_NAMES, TEST, TRAIN, UNDECIDED, VAL
from fl_sim.data.selections import ClientData, Selection, load_selections
from fl_sim.data.sources.columns import NO_ID
from fl_sim.io.tensors import load_tensors, save_tensors
from fl_sim.protocol.plan import SERVER
from fl_sim.protocol.queries import LeftOut
from fl_sim.utils.errors import InputError, MachineError
from fl_sim.utils.names import canonical_id
from fl_sim.utils.seeds import derive_seed

_FILE = "patients.safetensors"
_NO_PATIENT = -1


@dataclass(frozen=True)
class SplitRecord:
    """The hashes of some images and of their patients' ids, with the split that each was in."""

    digests: np.ndarray
    patients: np.ndarray
    splits: np.ndarray
    runs: tuple[str, ...]
    """The runs that it covers: its own, and those whose split that one kept."""

    @classmethod
    def of(cls, parties: Mapping[str, ClientData], run: str) -> Self:
        """Record a split. A target domain is left out, since a later run may train on it."""
        parts = [
            (selection, SPLIT_NAMES.index(split))
            for name, data in parties.items()
            for split, selection in data.items()
            if len(selection) and (name, split) != (SERVER, "test")
        ]
        ids = {cache: _patient_hashes(cache) for cache in {images.cache for images, _ in parts}}
        rows = [np.empty((3, 0), np.int64)]
        for images, code in parts:
            digests = images.cache.rgb_digests[images.indices]
            patients = ids[images.cache][images.indices]
            rows.append(np.stack([digests, patients, np.full(len(images), code)]))
        digests, patients, splits = np.hstack(rows)
        return cls(digests, patients, splits, (run,))

    @classmethod
    def joined(cls, records: Iterable[Self]) -> Self:
        parts = list(records)
        rows = np.hstack([[part.digests, part.patients, part.splits] for part in parts])
        digests, patients, splits = np.unique(rows, axis=1)
        runs = dict.fromkeys(run for part in parts for run in part.runs)
        return cls(digests, patients, splits, tuple(runs))

    @property
    def names_patients(self) -> bool:
        return bool((self.patients != _NO_PATIENT).any())

    def splits_of(self, images: ImageCache) -> np.ndarray:
        """Give each image the split that its patient was in, or UNDECIDED for a new patient.

        A patient is known by their id, or else by any of their images. One who was in two splits
        counts as in the first of train, val and test.
        """
        patients = _patient_hashes(images)
        by_id = np.full(len(patients), UNDECIDED)
        by_image = by_id.copy()
        units = Selection(images, np.arange(len(patients))).patients()
        for code in (TEST, VAL, TRAIN):
            in_split = self.splits == code
            by_id[np.isin(patients, self.patients[in_split]) & (patients != _NO_PATIENT)] = code
            is_same_image = np.isin(images.rgb_digests, self.digests[in_split])
            by_image[np.isin(units, units[is_same_image])] = code
        return np.where(by_id == UNDECIDED, by_image, by_id)

    def has_seen(self, images: ImageCache) -> np.ndarray:
        """Mark the images of training and validation patients, and new patients' copies of them."""
        splits = self.splits_of(images)
        is_seen = np.isin(splits, (TRAIN, VAL))
        units = images.independent_units
        return np.asarray(is_seen | ((splits == UNDECIDED) & np.isin(units, units[is_seen])))

    def save(self, folder: Path) -> None:
        tensors = {"digests": self.digests, "patients": self.patients, "splits": self.splits}
        save_tensors(folder / _FILE, tensors, {"runs": self.runs})

    @classmethod
    def load(cls, folder: Path, run: str) -> Self | None:
        """Read the record in a run's folder, or return None if it cannot be known.

        Release 0.2.0 wrote none, so it is then made from the image cache, if that is still there.
        """
        with suppress(MachineError):
            tensors, note = load_tensors(folder / _FILE)
            if run in note["runs"]:
                return cls(**tensors, runs=tuple(note["runs"]))
        try:
            record = cls.of(load_selections(folder / "split.safetensors"), run)
        except (MachineError, InputError, OSError):
            return None
        with suppress(MachineError):  # the folder may be read-only
            record.save(folder)
        return record


def save_split_record(
    folder: Path, parties: Mapping[str, ClientData], run: str, earlier: SplitRecord | None = None
) -> None:
    """Record a run's split, with the earlier patients that its data no longer has."""
    own = SplitRecord.of(parties, run)
    (SplitRecord.joined([earlier, own]) if earlier else own).save(folder)


def leave_out_seen(
    caches: Sequence[ImageCache], record: SplitRecord | None
) -> tuple[np.ndarray, LeftOut]:
    """Choose the images that no model has seen. `caches` has the data as each model decodes it."""
    is_seen = np.zeros(caches[0].shape[0], bool)
    if record:
        is_seen = np.any([record.has_seen(cache) for cache in set(caches)], axis=0)
    patients = Selection(caches[0], np.flatnonzero(is_seen)).patients()
    return np.flatnonzero(~is_seen), LeftOut(
        images=is_seen.sum(), patients=len(np.unique(patients))
    )


def _patient_hashes(images: ImageCache) -> np.ndarray:
    groups = images.columns.get("group")
    if not groups:
        return np.full(images.shape[0], _NO_PATIENT)
    hashes = {
        group: derive_seed(0, "patient", canonical_id(group))
        for group in set(groups)
        if not group.startswith(NO_ID)
    }
    return np.array([hashes.get(group, _NO_PATIENT) for group in groups], np.int64)
