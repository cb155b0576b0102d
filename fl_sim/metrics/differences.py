"""How much better one model is than another, on the same images of the same sites."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr, stdtrit

from fl_sim.metrics.confidence_intervals import Estimate, Z, newcombe
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.state import MetricState, Predictions, count_patients, sum_by_patient

_RESAMPLES = 2000
_MAX_DRAWS_AT_ONCE = 2**22
_MIN_PATIENTS = 10


def difference(
    metric: Metric, ours: Sequence[MetricState], theirs: Sequence[MetricState]
) -> Estimate | None:
    """Estimate our score minus theirs, or return None if there are too few patients to tell."""
    our_score = metric.estimate(*ours)
    their_score = metric.estimate(*theirs)
    if not (our_score and their_score and metric.is_comparable(ours, theirs)):
        return None
    patients = metric.informative_patients(ours)
    all_patients = count_patients(ours)
    if all_patients < _MIN_PATIENTS or patients < _MIN_PATIENTS / 2:
        return None

    our_influences = _influences_by_patient(metric, ours)
    their_influences = _influences_by_patient(metric, theirs)
    if our_influences is None or their_influences is None:
        return newcombe(our_score, their_score)  # sums cannot be paired, so this is wider
    value = our_score.value - their_score.value
    low, high = value + _bootstrap(our_influences - their_influences)

    # With few mistakes to resample, the bootstrap alone is too narrow, and can have no width.
    norms = np.linalg.norm(our_influences) * np.linalg.norm(their_influences)
    correlation = our_influences @ their_influences / max(norms, 1e-300)
    narrowest = newcombe(our_score, their_score, correlation * patients / (patients + 1))
    low = min(low, narrowest.low)
    high = max(high, narrowest.high)
    span = metric.bounds[1] - metric.bounds[0]
    return Estimate(value, float(max(-span, low)), float(min(span, high)))


def standard_error(
    metric: Metric, ours: Sequence[MetricState], theirs: Sequence[MetricState]
) -> float:
    """Estimate that of our score minus theirs. It is 0 if these states cannot tell."""
    scores = [metric.estimate(*sites) if sites else None for sites in (ours, theirs)]
    if not (scores[0] and scores[1]):
        return 0
    our_influences = _influences_by_patient(metric, ours)
    their_influences = _influences_by_patient(metric, theirs)
    if (
        our_influences is None
        or their_influences is None
        or len(our_influences) != len(their_influences)
    ):
        _, low, high = newcombe(scores[0], scores[1])  # unpaired, and so larger
        return (high - low) / (2 * Z)
    return float(np.linalg.norm(our_influences - their_influences))


def _influences_by_patient(metric: Metric, sites: Sequence[MetricState]) -> np.ndarray | None:
    predictions = [site for site in sites if isinstance(site, Predictions)]
    influences = metric.influences(predictions) if predictions else None
    if influences is None:
        return None
    return sum_by_patient(np.concatenate([site.patients for site in predictions]), influences)


def _bootstrap(influences: np.ndarray) -> np.ndarray:
    """Resample patients, and return the two ends of a 95% interval as offsets from the score.

    Each patient moves the score by their influence. Scoring each resample anew would drop the
    classes that it lacks, and so cover too little.
    """
    patients = len(influences)
    centred = influences - influences.mean()
    rng = np.random.default_rng(0)
    batch_size = max(1, _MAX_DRAWS_AT_ONCE // patients)
    shifts = []
    for start in range(0, _RESAMPLES, batch_size):
        resamples = min(batch_size, _RESAMPLES - start)
        drawn = rng.integers(patients, size=(resamples, patients))
        shifts.append(centred[drawn].sum(axis=1))
    tail = ndtr(stdtrit(patients - 1, 0.025))  # plain percentiles are too narrow for few patients
    return np.quantile(np.concatenate(shifts), [tail, 1 - tail])
