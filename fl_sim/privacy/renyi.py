"""The Rényi filter (Feldman and Zrnic, 2021), by which a site adds up its runs.

Rényi divergences of one order add up, even if each run is chosen after seeing the earlier ones.
That order must be fixed before the first run.
"""

import math
from collections.abc import Iterable
from functools import cache

import numpy as np

from fl_sim.protocol.privacy import Mechanism

TOTAL_DELTA = 1e-5
"""The delta of a site's limit, over all its runs."""
_ORDERS = range(2, 4097)


def divergence(mechanisms: Iterable[Mechanism], order: int) -> float:
    """Return the Rényi divergence of the mechanisms' composition at one order."""
    return sum(m.steps * _step_divergence(m.noise, m.rate, order) for m in mechanisms)


@cache
def _step_divergence(noise: float, rate: float, order: int) -> float:
    """Evaluate the binomial sum of Mironov, Talwar and Zhang (2019) for an integer order.

    Opacus has it too, but importing that would make `fl-sim status` load PyTorch.
    """
    if rate == 1:
        return order / (2 * noise * noise)
    terms = [
        math.log(math.comb(order, k))
        + k * math.log(rate)
        + (order - k) * math.log1p(-rate)
        + (k * k - k) / (2 * noise * noise)
        for k in range(order + 1)
    ]
    return max(0, float(np.logaddexp.reduce(terms)) / (order - 1))


def overhead(order: int) -> float:
    """Compute what is added to a divergence to make it an epsilon (Balle and others, 2020)."""
    return math.log1p(-1 / order) - math.log(TOTAL_DELTA * order) / (order - 1)


@cache
def best_order(limit: float) -> int:
    """Find the order at which the most Gaussian releases fit within the limit."""
    return max(_ORDERS, key=lambda order: (limit - overhead(order)) / order)
