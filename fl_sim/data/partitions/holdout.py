"""Split one client's images into train, validation and test."""

from collections.abc import Sequence

import numpy as np

from fl_sim.data.partitions.samples import TEST, TRAIN, UNDECIDED, VAL, ClientSplit, Samples
from fl_sim.settings.fields import Settings
from fl_sim.utils.seeds import derive_rng, derive_seed


def _stratified_mask(labels: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Choose `count` entries, among which each class has its share to within one."""
    chosen = np.zeros(len(labels), bool)
    if count > 0:
        by_label = np.lexsort((rng.random(len(labels)), labels))
        offset = rng.integers(len(labels))
        evenly_spaced = (np.arange(count) * len(labels) + offset) // count
        chosen[by_label[evenly_spaced]] = True
    return chosen


def sample_units(
    samples: Samples, indices: np.ndarray, share: float, rng: np.random.Generator
) -> np.ndarray:
    """Return a mask over `indices` that chooses about `share` of them, in whole groups."""
    unit, firsts = samples.units(indices)
    count = max(1, round(share * len(firsts)))
    return _stratified_mask(samples.labels[firsts], count, rng).take(unit)


def hash_keys(keys: Sequence[str | int], seed: int, purpose: str) -> np.ndarray:
    """Give each key a number from 0 to 1 that depends on no other key."""
    return np.array([derive_seed(seed, purpose, key) / 2**63 for key in keys])


def hash_units(samples: Samples, indices: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """Give each image a number from 0 to 1 that depends on its own unit, and on no other."""
    keys = samples.digests if samples.groups is None else samples.groups
    return hash_keys(keys[indices].tolist(), seed, purpose)


def hash_split(keys: Sequence[str | int], seed: int, test: float, val: float) -> np.ndarray:
    """Put each key in the test, validation or training split, by a keyed hash of that key alone."""
    position = hash_keys(keys, seed, "hold out")
    return np.select([position < test, 1 - position < val], [TEST, VAL], TRAIN)


def hold_out(
    samples: Samples,
    indices: np.ndarray,
    client: str,
    settings: Settings,
    group_splits: dict[str, int],
    test: bool = True,
) -> ClientSplit:
    """Split one client's images, keeping to any split that the source prescribes.

    It depends on the seed, the client's name and its images alone, so a real site makes the same
    split as a simulation. `group_splits` has the groups that earlier clients placed, and gains
    this client's. Unless `test` is true, no test images are drawn.
    """
    indices = samples.in_order(indices)
    unit, firsts = samples.units(indices)
    splits = samples.splits[firsts].copy()  # one for each unit
    prescribed = set(splits.tolist())
    is_free = (splits == UNDECIDED) | (splits == TRAIN)
    if samples.groups is not None:
        for position, group in enumerate(samples.groups[firsts]):
            if group in group_splits:
                splits[position] = group_splits[group]
                is_free[position] = False
    splits[is_free] = TRAIN
    shares = {TEST: settings.test_fraction if test else 0, VAL: settings.val_fraction}
    for split, share in shares.items():
        if not share or split in prescribed:
            continue
        if settings.splits_by_hash:
            hashes = hash_units(samples, firsts, settings.seed, "hold out")
            from_end = hashes if split == TEST else 1 - hashes
            splits[is_free & (from_end < share)] = split
        else:
            wanted = max(1, round(share * len(firsts))) - int((splits == split).sum())
            available = np.flatnonzero(is_free & (splits == TRAIN))
            count = min(wanted, len(available), int((splits == TRAIN).sum()) - 1)
            rng = derive_rng(settings.seed, "hold out", client, split)
            chosen = _stratified_mask(samples.labels[firsts[available]], count, rng)
            splits[available[chosen]] = split
    if samples.groups is not None:
        group_splits.update(zip(samples.groups[firsts].tolist(), splits.tolist(), strict=True))
    by_image = splits[unit]
    return ClientSplit(
        train=indices[by_image == TRAIN],
        val=indices[by_image == VAL],
        test=indices[by_image == TEST],
    )
