"""From noise to epsilon, and back. Data sets are neighbours if one has one more unit."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache

from scipy.optimize import brentq
from scipy.special import log_ndtr

from fl_sim.protocol.privacy import Mechanism
from fl_sim.utils.imports import import_opacus

_MOST_TIGHT_EPSILON = 100  # beyond it, the numerical accountant's grid takes gigabytes
_ORDERS = [*range(2, 33), 64, 128, 256, 512]
_MOST_TRIALS = 16


def merged(mechanisms: Iterable[Mechanism]) -> tuple[Mechanism, ...]:
    steps = Counter[tuple[float, float]]()
    for one in mechanisms:
        steps[one.noise, one.rate] += one.steps
    return tuple(Mechanism(noise=noise, rate=rate, steps=n) for (noise, rate), n in steps.items())


def epsilon_of(mechanisms: Iterable[Mechanism], delta: float) -> float:
    """An upper bound on them all together."""
    return _epsilon(merged(mechanisms), delta)


@cache
def _epsilon(mechanisms: tuple[Mechanism, ...], delta: float) -> float:
    if all(one.rate == 1 for one in mechanisms):
        return gaussian_epsilon(math.sqrt(sum(m.steps / m.noise**2 for m in mechanisms)), delta)
    import_opacus()
    from opacus.accountants import PRVAccountant, RDPAccountant

    loose, tight = RDPAccountant(), PRVAccountant()
    loose.history = tight.history = [(one.noise, one.rate, one.steps) for one in mechanisms]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of logarithms at a rate of 1, and of the orders' range
        bound = max(0, float(loose.get_epsilon(delta, alphas=_ORDERS)))
        if bound > _MOST_TIGHT_EPSILON:
            return bound
        try:
            error = min(0.01, max(bound / 100, 0.001))
            return max(0, min(bound, float(tight.get_epsilon(delta, eps_error=error))))
        except (RuntimeError, ValueError):  # it has found its own rounding too coarse
            return bound


def _gaussian_delta(shift: float, epsilon: float) -> float:
    """Exact, for two normal distributions `shift` deviations apart (Balle and Wang, 2018)."""
    above, below = (log_ndtr(side * shift / 2 - epsilon / shift) for side in (1, -1))
    return math.exp(above) - math.exp(epsilon + below)


def gaussian_epsilon(shift: float, delta: float) -> float:
    if not shift or _gaussian_delta(shift, 0) <= delta:
        return 0.0
    most = shift**2 / 2 + shift * math.sqrt(2 * math.log(1 / delta))
    return float(brentq(lambda epsilon: _gaussian_delta(shift, epsilon) - delta, 0, most))


@cache
def noise_of_one_release(epsilon: float, delta: float) -> float:
    shift = brentq(lambda shift: _gaussian_delta(shift, epsilon) - delta, 1e-9, 1e3, xtol=1e-14)
    return math.ceil(1e6 / float(shift)) / 1e6


def least_noise(spent: Callable[[float], float], epsilon: float) -> float:
    """For which `spent` is just under `epsilon`. Raises a ValueError if there is none.

    Each trial can take a second, so it follows the curve, which is nearly straight in logarithms.
    """
    noise, slope, last, enough = 2.0, -1.2, None, []
    for _ in range(_MOST_TRIALS):
        if (share := max(spent(noise) / epsilon, 1e-9)) <= 1:
            enough.append(noise)
        if 0.995 <= share <= 1:
            break
        if last and noise != last[0]:
            slope = min(math.log(share / last[1]) / math.log(noise / last[0]), -0.5)
        last, factor = (noise, share), (0.998 / share) ** (1 / slope)
        noise = float(f"{noise * min(max(factor, 0.5), 8):.5g}")
    return min(enough)
