"""How much better one model is than another, on the same images of the same sites."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import ndtr, stdtrit

from fl_sim.metrics import noised, scores
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.predictions import MetricState, Predictions, SummedState

_RESAMPLES = 2000
_MOST_DRAWS = 2**22  # held at once
_FEWEST_PATIENTS = 10

Sites = Sequence[MetricState]


def estimate(name: str, sites: Sites) -> Estimate | None:
    """Over all the sites' images, but for the AUC, which compares images within a site."""
    if name == "auc":
        return scores.auc(*sites)
    if noised.is_noised(*sites):
        return scores.HEADLINES[name](noised.total(sites))
    paired = [one for one in sites if isinstance(one, Predictions)]
    if paired and paired[0].is_multi_label:
        return scores.HEADLINES[name](Predictions.joined(paired))
    tables = {key: np.sum([one.table(key) for one in sites], 0) for key in ("confusion", "moments")}
    return scores.HEADLINES[name](SummedState(tables))


def difference(name: str, ours: Sites, theirs: Sites) -> Estimate | None:
    """None if there are too few patients to say anything."""
    first, second = estimate(name, ours), estimate(name, theirs)
    patients, in_all = _telling_patients(name, ours), _telling_patients("accuracy", ours)
    if not (first and second) or in_all < _FEWEST_PATIENTS or patients < _FEWEST_PATIENTS / 2:
        return None
    value = first.value - second.value
    paired = [[one for one in sites if isinstance(one, Predictions)] for sites in (ours, theirs)]
    if not all(paired):  # sums cannot be paired, so the interval is wider than it need be
        return _newcombe(first, second, 0)
    owners = np.concatenate([site.patients for site in paired[0]])
    one, other = (scores.by_patient(owners, _INFLUENCES[name](sites)) for sites in paired)
    low, high = value + 100 * _bootstrap(one - other)
    # With few mistakes to resample, the bootstrap alone is too narrow, and can have no width.
    correlation = one @ other / max(np.linalg.norm(one) * np.linalg.norm(other), 1e-300)
    least = _newcombe(first, second, correlation * patients / (patients + 1))
    return Estimate(
        value, *np.clip([min(low, least.low), max(high, least.high)], -100, 100).tolist()
    )


def _telling_patients(name: str, sites: Sites) -> float:
    """A score that weighs classes alike rests on those outside the commonest."""
    counts = np.array([site.counts / site.patient_size for site in sites])
    if sites[0].is_multi_label:  # each finding's rarer side, though a patient counts once
        patients = np.array([[site.images / site.patient_size] for site in sites])
        rarer = np.minimum(counts, patients - counts).sum()
        return float(patients.sum() if name == "accuracy" else min(rarer, patients.sum()))
    if name == "auc":  # a site ranks only its own
        return float(np.sum(counts.sum(axis=1) - counts.max(axis=1)))
    return float(counts.sum() - (name != "accuracy") * counts.sum(axis=0).max())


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


def _accuracy(sites: Sequence[Predictions]) -> np.ndarray:
    hits = np.concatenate([site.hits for site in sites])
    return scores.deviations(hits, np.array(len(hits)), hits.mean(), hits.mean())


_INFLUENCES: dict[str, Callable[[Sequence[Predictions]], np.ndarray]] = {
    "accuracy": _accuracy,
    "balanced_accuracy": scores.balanced_influences,
    "auc": scores.auc_influences,
}
