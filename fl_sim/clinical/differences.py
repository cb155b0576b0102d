"""How much better one model is than another, on the same images of the same sites."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import ndtr, stdtrit

from fl_sim.clinical import scores
from fl_sim.clinical.evidence import Evidence, Predictions, Sums
from fl_sim.clinical.intervals import Estimate

_RESAMPLES = 2000
_MOST_WEIGHTS = 2**22  # held at once
_FEWEST_PATIENTS = 10

Sites = Sequence[Evidence]
Weighted = Callable[[Sequence[Predictions], list[np.ndarray]], np.ndarray]
"""A score under each row of weights. They are given by site, shaped (resamples, images)."""


def estimate(name: str, sites: Sites) -> Estimate | None:
    """Over all the sites' images, but for the AUC, which compares images within a site."""
    if name == "auc":
        return scores.auc(*sites)
    tables = {key: np.sum([one.table(key) for one in sites], 0) for key in ("confusion", "moments")}
    return scores.HEADLINES[name](Sums(tables))


def difference(name: str, ours: Sites, theirs: Sites) -> Estimate | None:
    """None if there are too few patients to say anything."""
    first, second = estimate(name, ours), estimate(name, theirs)
    patients = sum(site.counts.sum() / site.patient_size for site in ours)
    if not (first and second) or patients < _FEWEST_PATIENTS:
        return None
    value = first.value - second.value
    paired = [[one for one in sites if isinstance(one, Predictions)] for sites in (ours, theirs)]
    if all(paired):
        return Estimate(value, *_bootstrap(_WEIGHTED[name], *paired))
    # Newcombe's interval. Sums cannot be paired, so it is wider than it need be.
    below = np.hypot(first.value - first.low, second.high - second.value)
    above = np.hypot(first.high - first.value, second.value - second.low)
    return Estimate(value, value - float(below), value + float(above))


def _bootstrap(
    score: Weighted, ours: Sequence[Predictions], theirs: Sequence[Predictions]
) -> tuple[float, float]:
    owner = np.unique(np.concatenate([site.patients for site in ours]), return_inverse=True)[1]
    patients, rng = owner.max() + 1, np.random.default_rng(0)
    ends, gaps = np.cumsum([len(site.labels) for site in ours])[:-1], []
    at_once = max(1, _MOST_WEIGHTS // len(owner))
    for done in range(0, _RESAMPLES, at_once):
        drawn = rng.multinomial(
            patients, np.full(patients, 1 / patients), min(at_once, _RESAMPLES - done)
        )
        weights = np.split(drawn.astype(np.float32)[:, owner], ends, axis=1)
        with np.errstate(invalid="ignore", divide="ignore"):  # a resample may lack a class
            gaps.append(100 * (score(ours, weights) - score(theirs, weights)))
    # Plain percentiles cover too little when the patients are few.
    tail = ndtr(stdtrit(patients - 1, 0.025) * np.sqrt(patients / (patients - 1)))
    low, high = np.nanquantile(np.concatenate(gaps), [tail, 1 - tail])
    return float(low), float(high)


def _hits_by_class(
    sites: Sequence[Predictions], weights: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    whole, joined = Predictions.joined(sites), np.concatenate(weights, axis=1)
    of_class = (whole.labels[:, None] == np.flatnonzero(whole.counts)).astype(np.float32)
    return (joined * (whole.predicted == whole.labels)) @ of_class, joined @ of_class


def _accuracy(sites: Sequence[Predictions], weights: list[np.ndarray]) -> np.ndarray:
    hits, images = _hits_by_class(sites, weights)
    return np.asarray(hits.sum(axis=1) / images.sum(axis=1))


def _balanced_accuracy(sites: Sequence[Predictions], weights: list[np.ndarray]) -> np.ndarray:
    return _mean_ratio(*_hits_by_class(sites, weights))


def _auc(sites: Sequence[Predictions], weights: list[np.ndarray]) -> np.ndarray:
    won, pairs = np.zeros((2, len(weights[0]), len(sites[0].counts)))
    for site, weight in zip(sites, weights, strict=True):
        size = weight.sum(axis=1) + 1
        for label in site.rankable():
            confidence, own = site.logs[:, label], site.labels == label
            others = np.flatnonzero(~own)[np.argsort(confidence[~own])]
            passed = np.pad(weight[:, others].cumsum(axis=1), ((0, 0), (1, 0)))
            left, right = (
                passed[:, np.searchsorted(confidence[others], confidence[own], side)]
                for side in ("left", "right")
            )
            won[:, label] += (weight[:, own] * (left + right) / 2).sum(axis=1, dtype=float) / size
            pairs[:, label] += weight[:, own].sum(axis=1, dtype=float) * passed[:, -1] / size
    return _mean_ratio(won, pairs)


def _mean_ratio(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    return np.asarray(np.nansum(parts / wholes, axis=1) / np.count_nonzero(wholes, axis=1))


_WEIGHTED: dict[str, Weighted] = {
    "accuracy": _accuracy,
    "balanced_accuracy": _balanced_accuracy,
    "auc": _auc,
}
