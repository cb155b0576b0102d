"""95% Wilson intervals, with an effective sample size for images that share a patient."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    """A score with its 95% interval, in percent, or in percentage points for a difference."""

    value: float
    low: float
    high: float


def wilson(share: float, size: float, z: float = Z) -> Estimate:
    """Compute Wilson's score interval for a proportion of `size` independent observations."""
    correction = z**2 / size
    centre = share + correction / 2
    margin = z * np.sqrt(max(0, share * (1 - share)) / size + correction / (4 * size))
    low = (centre - margin) / (1 + correction)
    high = (centre + margin) / (1 + correction)
    return Estimate(100 * float(share), 100 * max(0.0, float(low)), 100 * min(1.0, float(high)))


def newcombe(first: Estimate, second: Estimate, correlation: float = 0) -> Estimate:
    """Compute Newcombe's interval for a difference, from the two scores' own intervals."""

    def joint_margin(a: float, b: float) -> float:
        return float(np.sqrt(max(0, a**2 + b**2 - 2 * correlation * a * b)))

    value = first.value - second.value
    below = joint_margin(first.value - first.low, second.high - second.value)
    above = joint_margin(first.high - first.value, second.value - second.low)
    return Estimate(value, value - below, value + above)


def effective_size(share: float, variance: float, patients: float) -> float:
    """Return the number of independent images whose proportion would have this variance.

    The variance is inflated, since it was itself estimated from so many patients. Each patient
    counts as one image at least.
    """
    if patients <= 1 or variance < 1e-15:
        return patients
    from scipy.special import stdtrit  # `predict` reads these records, and needs no SciPy

    inflation = (stdtrit(patients - 1, 0.975) / Z) ** 2 * patients / (patients - 1)
    return float(max(patients, share * (1 - share) / (variance * inflation)))


def share_and_size(
    counts: np.ndarray, moments: np.ndarray, hit: int, miss: int
) -> tuple[float, float] | None:
    """Return the share of `hit` among two outcomes and its effective size, if either occurs.

    `moments` sums, over the patients, the products of a patient's counts of each two outcomes.
    """
    images = counts[hit] + counts[miss]
    if not images:
        return None
    share = counts[hit] / images
    pair_moments = moments[np.ix_([hit, miss], [hit, miss])]
    residual = np.array([1 - share, -share])
    variance = residual @ pair_moments @ residual / images**2
    patients = images**2 / pair_moments.sum()
    return share, min(images, effective_size(share, variance, patients))


def deviations(
    values: np.ndarray, size: np.ndarray, group_mean: np.ndarray | float, overall_mean: float
) -> np.ndarray:
    """Scale each value's distance from its group's mean, so that the squares sum to a variance.

    A value that is alone in its group is measured from the overall mean, or it would seem certain.
    """
    centre = np.where(size > 1, group_mean, overall_mean)
    return np.asarray((values - centre) / np.sqrt(size * (size - 1)).clip(1))
