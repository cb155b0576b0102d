"""The one source of training batches."""

import itertools
from collections.abc import Iterator

import numpy as np

from fl_sim.training.dp_sgd import DpSgd


def sample_batches(
    images: int, size: int, epochs: int, steps: int | None, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Positions of images, shuffled anew in each pass. If given, `steps` replaces `epochs`."""
    orders = (
        rng.permutation(images) for _ in (range(epochs) if steps is None else itertools.count())
    )
    batches = (order[start : start + size] for order in orders for start in range(0, images, size))
    return itertools.islice(batches, steps)


def sample_units(dp_sgd: DpSgd, steps: int) -> Iterator[np.ndarray]:
    """Each unit is in each batch by its own chance, with all its images. A batch may be empty."""
    for _ in range(steps):
        dp_sgd.count_step()
        drawn = dp_sgd.stream.uniform(dp_sgd.units.max(initial=-1) + 1) < dp_sgd.cost.rate
        yield np.flatnonzero(drawn[dp_sgd.units])
