"""The Gaussian mechanism, and the noise that each kind of release takes from a run's epsilon."""

import math

import numpy as np

from fl_sim.privacy.secure_random import Stream
from fl_sim.protocol.job import Job
from fl_sim.settings.fields import Settings
from fl_sim.utils.errors import InputError

_GRID = 2.0**-20
_SIZES_SHARE = 0.05
"""The share of a run's 1/σ² that pays for a site's sizes. It raises the other noise by 2.6%."""


def add_noise(
    values: np.ndarray, deviation: float | np.ndarray, sensitivity: float, stream: Stream
) -> np.ndarray:
    """Add noise in float64, and round the result to a multiple of `sensitivity` times 2⁻²⁰.

    Without the rounding, the last bits of a result can show which values it came from.
    """
    noised = values.astype(np.float64) + deviation * stream.normal(*values.shape)
    step = sensitivity * _GRID
    return np.asarray(np.rint(noised / step) * step + 0.0)  # adding 0 turns -0 into 0


def whole_noise(settings: Settings) -> float:
    """Compute the noise of one release that spends all of the run's epsilon."""
    from fl_sim.privacy.accounting import noise_of_one_release  # most runs' servers need no SciPy

    return noise_of_one_release(settings.epsilon, settings.delta)


def size_noise(settings: Settings) -> float:
    """Compute the noise multiplier of a site's split sizes."""
    return whole_noise(settings) / math.sqrt(_SIZES_SHARE)


def release_noise(job: Job) -> float:
    """Compute the noise of one release that spends what the sites' sizes leave of the epsilon."""
    whole = whole_noise(job.settings)
    unpaid = [sizes.noise for sizes in job.sizes.values() if sizes.unpaid]
    if not unpaid:
        return whole
    of_sizes = min(unpaid)
    if of_sizes <= whole:
        raise InputError("the sites' sizes would take all of this run's epsilon.")
    return 1 / math.sqrt(1 / whole**2 - 1 / of_sizes**2)


def head_noise(job: Job) -> float:
    """Compute a closed-form head's noise. Any training afterwards gets about half the budget."""
    return release_noise(job) * (1 if job.settings.method == "closed-form" else math.sqrt(2))
