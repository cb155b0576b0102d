"""Cross-validation: giving each patient the one fold in which they are tested."""

from dataclasses import replace

import numpy as np

from fl_sim.data.partitions.holdout import hash_keys, hash_units
from fl_sim.data.partitions.samples import TEST, TRAIN, UNDECIDED, Samples
from fl_sim.settings.fields import Settings


def unsplit(samples: Samples, without_labels: bool) -> Samples:
    """Drop any split that the source prescribes and, if asked, all knowledge of the labels."""
    labels = np.zeros_like(samples.labels) if without_labels else samples.labels
    return replace(samples, labels=labels, splits=np.full_like(samples.splits, UNDECIDED))


def with_test_fold(
    samples: Samples, by_client: dict[str, np.ndarray], settings: Settings
) -> Samples:
    """Mark the images of the run's `fold` as test, and the rest as train. No label is read."""
    if settings.splits_by_hash:
        everyone = np.arange(len(samples.labels))
        folds = (hash_units(samples, everyone, settings.seed, "fold") * settings.folds).astype(int)
    else:
        folds = _balanced_folds(samples, by_client, settings)
    return replace(samples, splits=np.where(folds + 1 == settings.fold, TEST, TRAIN))


def _balanced_folds(
    samples: Samples, by_client: dict[str, np.ndarray], settings: Settings
) -> np.ndarray:
    """Give each client's folds equal numbers of patients. Copies of an image share a fold."""
    assert samples.linked is not None
    units = np.unique(samples.linked, return_inverse=True)[1]
    # A unit is known by its content, so that renaming or reordering files changes nothing.
    contents = np.full(units.max() + 1, np.iinfo(np.int64).max)
    np.minimum.at(contents, units, samples.digests)
    draws = hash_keys(contents.tolist(), settings.seed, "fold")
    folds = np.full(len(contents), -1)
    for name in sorted(by_client):
        own = np.unique(units[by_client[name]])
        own = own[np.argsort(draws[own], kind="stable")]
        sizes = np.bincount(folds[own][folds[own] >= 0], minlength=settings.folds)
        for unit in own[folds[own] < 0].tolist():  # a patient of an earlier client has a fold
            folds[unit] = sizes.argmin()
            sizes[folds[unit]] += 1
    return np.asarray(folds[units])
