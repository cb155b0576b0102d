"""The samplers from which all training batches come."""

import itertools
from collections.abc import Iterator

import numpy as np

from fl_sim.training.dp_sgd import DpSgd


def sample_batches(
    images: int, size: int, epochs: int, steps: int | None, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield batches of image positions, reshuffled in each epoch. `steps` overrides `epochs`."""

    def batches() -> Iterator[np.ndarray]:
        for _ in range(epochs) if steps is None else itertools.count():
            order = rng.permutation(images)
            for start in range(0, images, size):
                yield order[start : start + size]

    return itertools.islice(batches(), steps)


def sample_units(dp_sgd: DpSgd, steps: int) -> Iterator[np.ndarray]:
    """Poisson-sample the privacy units, each with all its images. A batch may be empty."""
    for _ in range(steps):
        dp_sgd.count_step()
        drawn = dp_sgd.stream.uniform(dp_sgd.units.max(initial=-1) + 1) < dp_sgd.cost.rate
        yield np.flatnonzero(drawn[dp_sgd.units])
