"""The train, validation and test split inside one client."""

from collections.abc import Sequence

import numpy as np

from fl_sim.data.partitions.samples import TEST, TRAIN, UNDECIDED, VAL, ClientSplit, Samples
from fl_sim.settings.fields import Settings
from fl_sim.utils.seeds import derive_rng, derive_seed


def stratified(labels: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """A mask of `count` entries, in which each class has its share to within one."""
    chosen = np.zeros(len(labels), bool)
    if count > 0:
        by_label = np.lexsort((rng.random(len(labels)), labels))
        chosen[by_label[(np.arange(count) * len(labels) + rng.integers(len(labels))) // count]] = (
            True
        )
    return chosen


def lots(samples: Samples, indices: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """For each image, a number from 0 to 1 that depends on its own unit, and on no other."""
    keys = samples.digests if samples.groups is None else samples.groups
    return hashed_positions(keys[indices].tolist(), seed, purpose)


def hashed_positions(keys: Sequence[str | int], seed: int, purpose: str) -> np.ndarray:
    """Give each key a number from 0 to 1 that depends on no other key."""
    return np.array([derive_seed(seed, purpose, key) / 2**63 for key in keys])


def hash_split(keys: Sequence[str | int], seed: int, test: float, val: float) -> np.ndarray:
    """Put each key in the test, validation or training split, by a keyed hash of that key alone."""
    position = hashed_positions(keys, seed, "hold out")
    return np.select([position < test, 1 - position < val], [TEST, VAL], TRAIN)


def set_aside(
    samples: Samples, indices: np.ndarray, share: float, rng: np.random.Generator
) -> np.ndarray:
    """A mask over `indices` of about `share` of them, in whole groups."""
    unit, firsts = samples.units(indices)
    return stratified(samples.labels[firsts], max(1, round(share * len(firsts))), rng).take(unit)


def hold_out(
    samples: Samples,
    indices: np.ndarray,
    client: str,
    settings: Settings,
    group_sides: dict[str, int],
    test: bool = True,
) -> ClientSplit:
    """Split one client's images, keeping to any split that the source prescribes.

    It depends on the seed, the client's name and its images alone, so a real site makes the same
    split as a simulation. `group_sides` carries the groups that earlier clients placed.
    """
    indices = samples.in_order(indices)
    unit, firsts = samples.units(indices)
    sides = samples.splits[firsts].copy()
    prescribed = set(sides.tolist())
    free = (sides == UNDECIDED) | (sides == TRAIN)
    if samples.groups is not None:
        for position, group in enumerate(samples.groups[firsts]):
            if group in group_sides:
                sides[position], free[position] = group_sides[group], False
    sides[free] = TRAIN
    shares = {TEST: settings.test_fraction if test else 0, VAL: settings.val_fraction}
    for side, share in shares.items():
        if share and side not in prescribed and settings.epsilon:
            lot = lots(samples, firsts, settings.seed, "hold out")
            sides[free & ((lot if side == TEST else 1 - lot) < share)] = side
        elif share and side not in prescribed:
            wanted = max(1, round(share * len(firsts))) - int((sides == side).sum())
            candidates = np.flatnonzero(free & (sides == TRAIN))
            count = min(wanted, len(candidates), int((sides == TRAIN).sum()) - 1)
            rng = derive_rng(settings.seed, "hold out", client, side)
            sides[candidates[stratified(samples.labels[firsts[candidates]], count, rng)]] = side
    if samples.groups is not None:
        group_sides.update(zip(samples.groups[firsts].tolist(), sides.tolist(), strict=True))
    return ClientSplit(*(indices[sides[unit] == side] for side in (TRAIN, VAL, TEST)))
