"""Privacy accounting: from noise to epsilon, and back.

Two data sets are neighbours if one has one more unit (an image or a patient) than the other.
"""

import math
import warnings
from collections.abc import Callable, Iterable
from functools import cache

from scipy.optimize import brentq
from scipy.special import log_ndtr

from fl_sim.protocol.privacy import Mechanism, merged
from fl_sim.utils.imports import import_opacus

_MAX_PRV_EPSILON = 100  # beyond it, the numerical accountant's grid takes gigabytes
_ORDERS = [*range(2, 33), 64, 128, 256, 512]
_MAX_TRIALS = 16


def epsilon_of(mechanisms: Iterable[Mechanism], delta: float) -> float:
    """Return an upper bound on the epsilon of the mechanisms' composition."""
    return _epsilon(merged(mechanisms), delta)


@cache
def _epsilon(mechanisms: tuple[Mechanism, ...], delta: float) -> float:
    if all(m.rate == 1 for m in mechanisms):  # without sampling, they compose to one Gaussian
        return gaussian_epsilon(math.sqrt(sum(m.steps / m.noise**2 for m in mechanisms)), delta)
    import_opacus()
    from opacus.accountants import PRVAccountant, RDPAccountant

    rdp, prv = RDPAccountant(), PRVAccountant()
    rdp.history = prv.history = [(m.noise, m.rate, m.steps) for m in mechanisms]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about logarithms at a rate of 1, and the range of orders
        bound = max(0, float(rdp.get_epsilon(delta, alphas=_ORDERS)))
        if bound > _MAX_PRV_EPSILON:
            return bound
        try:
            error = min(0.01, max(bound / 100, 0.001))
            return max(0, min(bound, float(prv.get_epsilon(delta, eps_error=error))))
        except (RuntimeError, ValueError):  # the PRV accountant found its discretization too coarse
            return bound


def _gaussian_delta(shift: float, epsilon: float) -> float:
    """Return the exact delta of two Gaussians `shift` deviations apart (Balle and Wang, 2018)."""
    above, below = (log_ndtr(sign * shift / 2 - epsilon / shift) for sign in (1, -1))
    return math.exp(above) - math.exp(epsilon + below)


def gaussian_epsilon(shift: float, delta: float) -> float:
    """Return the exact epsilon of a Gaussian mechanism whose noise multiplier is 1 / `shift`."""
    if not shift or _gaussian_delta(shift, 0) <= delta:
        return 0.0
    upper_bound = shift**2 / 2 + shift * math.sqrt(2 * math.log(1 / delta))
    return float(brentq(lambda epsilon: _gaussian_delta(shift, epsilon) - delta, 0, upper_bound))


@cache
def noise_of_one_release(epsilon: float, delta: float) -> float:
    """Return the noise multiplier, rounded up, at which one Gaussian release spends `epsilon`."""
    shift = brentq(lambda shift: _gaussian_delta(shift, epsilon) - delta, 1e-9, 1e3, xtol=1e-14)
    return math.ceil(1e6 / float(shift)) / 1e6


def least_noise(spent: Callable[[float], float], epsilon: float) -> float:
    """Find the noise at which `spent` is just under `epsilon`, or raise a ValueError.

    Each trial can take a second, so this is a secant search on the logarithms of noise and
    epsilon, between which the curve is nearly straight.
    """
    noise, slope = 2.0, -1.2
    previous: tuple[float, float] | None = None
    sufficient = []
    for _ in range(_MAX_TRIALS):
        share = max(spent(noise) / epsilon, 1e-9)
        if share <= 1:
            sufficient.append(noise)
        if 0.995 <= share <= 1:
            break
        if previous:
            last_noise, last_share = previous
            if noise != last_noise:
                slope = min(math.log(share / last_share) / math.log(noise / last_noise), -0.5)
        previous = noise, share
        factor = (0.998 / share) ** (1 / slope)
        factor = min(max(factor, 0.5), 8)
        noise = float(f"{noise * factor:.5g}")
    return min(sufficient)
