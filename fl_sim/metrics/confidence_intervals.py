"""95% intervals. Each is Wilson's, for as many independent images as would vary as much."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    """In percent, or in points for a difference."""

    value: float
    low: float
    high: float


def wilson(share: float, size: float) -> Estimate:
    pull = Z**2 / size
    reach = Z * np.sqrt(max(0, share * (1 - share)) / size + pull / (4 * size))
    low, high = ((share + pull / 2 + side * reach) / (1 + pull) for side in (-1, 1))
    return Estimate(100 * float(share), 100 * max(0.0, float(low)), 100 * min(1.0, float(high)))


def effective_size(share: float, variance: float, patients: float) -> float:
    """For a variance that was itself estimated from so many patients, who count once at least."""
    if patients <= 1 or variance < 1e-15:
        return patients
    from scipy.special import stdtrit  # `predict` reads these records, and needs no SciPy

    doubt = (stdtrit(patients - 1, 0.975) / Z) ** 2 * patients / (patients - 1)
    return float(max(patients, share * (1 - share) / (variance * doubt)))


def share_and_size(
    counts: np.ndarray, moments: np.ndarray, hit: int, miss: int
) -> tuple[float, float] | None:
    """Of one outcome among two, from their counts and their moments over patients."""
    if not (images := counts[hit] + counts[miss]):
        return None
    share, pair = counts[hit] / images, moments[np.ix_([hit, miss], [hit, miss])]
    residual = np.array([1 - share, -share])
    variance = residual @ pair @ residual / images**2
    return share, min(images, effective_size(share, variance, images**2 / pair.sum()))


def deviations(
    values: np.ndarray, size: np.ndarray, group_mean: np.ndarray | float, overall_mean: float
) -> np.ndarray:
    """Scale each value's distance from its group's mean, so that the squares sum to a variance.

    A value that is alone in its group is measured from the overall mean, or it would seem certain.
    """
    centre = np.where(size > 1, group_mean, overall_mean)
    return np.asarray((values - centre) / np.sqrt(size * (size - 1)).clip(1))
