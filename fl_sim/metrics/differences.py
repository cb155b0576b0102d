"""How much better one model is than another, on the same images of the same sites."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr, stdtrit

from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.state import MetricState, Predictions, sum_by_patient

_RESAMPLES = 2000
_MOST_DRAWS = 2**22  # held at once
_FEWEST_PATIENTS = 10

Sites = Sequence[MetricState]


def difference(metric: Metric, ours: Sites, theirs: Sites) -> Estimate | None:
    """Estimate our score minus theirs, or return None if there are too few patients to tell."""
    first, second = metric.estimate(*ours), metric.estimate(*theirs)
    if not (first and second):
        return None
    patients = metric.informative_patients(ours)
    all_patients = sum(site.images / site.patient_size for site in ours)
    if all_patients < _FEWEST_PATIENTS or patients < _FEWEST_PATIENTS / 2:
        return None
    one, other = _influences_by_patient(metric, ours), _influences_by_patient(metric, theirs)
    if one is None or other is None:  # sums cannot be paired, so the interval is wider
        return _newcombe(first, second, 0)
    value = first.value - second.value
    low, high = value + _bootstrap(one - other)
    # With few mistakes to resample, the bootstrap alone is too narrow, and can have no width.
    correlation = one @ other / max(np.linalg.norm(one) * np.linalg.norm(other), 1e-300)
    least = _newcombe(first, second, correlation * patients / (patients + 1))
    span = metric.bounds[1] - metric.bounds[0]
    return Estimate(
        value, float(max(-span, min(low, least.low))), float(min(span, max(high, least.high)))
    )


def _influences_by_patient(metric: Metric, sites: Sites) -> np.ndarray | None:
    predictions = [site for site in sites if isinstance(site, Predictions)]
    influences = metric.influences(predictions) if predictions else None
    if influences is None:
        return None
    return sum_by_patient(np.concatenate([site.patients for site in predictions]), influences)


def _newcombe(first: Estimate, second: Estimate, correlation: float) -> Estimate:
    """From the two scores' own intervals."""

    def reach(one: float, other: float) -> float:
        return float(np.sqrt(max(0, one**2 + other**2 - 2 * correlation * one * other)))

    value = first.value - second.value
    below = reach(first.value - first.low, second.high - second.value)
    return Estimate(
        value, value - below, value + reach(first.high - first.value, second.value - second.low)
    )


def _bootstrap(influences: np.ndarray) -> np.ndarray:
    """Of patients, each moving the score by their influence.

    Scoring each resample anew would drop the classes that it lacks, and so cover too little.
    """
    patients, rng, centred = (
        len(influences),
        np.random.default_rng(0),
        influences - influences.mean(),
    )
    at_once = max(1, _MOST_DRAWS // patients)
    shifts = [
        centred[rng.integers(patients, size=(min(at_once, _RESAMPLES - done), patients))].sum(
            axis=1
        )
        for done in range(0, _RESAMPLES, at_once)
    ]
    tail = ndtr(stdtrit(patients - 1, 0.025))  # plain percentiles are too narrow for few patients
    return np.quantile(np.concatenate(shifts), [tail, 1 - tail])
