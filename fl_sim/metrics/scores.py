"""Scores with their intervals, in which the patient is the unit."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fl_sim.metrics import noised
from fl_sim.metrics.confidence_intervals import Estimate, Z, share_and_size, wilson
from fl_sim.metrics.noised import NoisedState
from fl_sim.metrics.predictions import MetricState, Predictions
from fl_sim.objectives.tallies import CONFIDENCE_UNITS, OUTCOMES, has

# The outcome that each counts, and the one that it is counted against.
RATES = {
    "sensitivity": ("tp", "fn"),
    "specificity": ("tn", "fp"),
    "ppv": ("tp", "fp"),
    "npv": ("tn", "fn"),
}


def rates(counts: np.ndarray, moments: np.ndarray) -> dict[str, Estimate | None]:
    """Of one class."""
    shares = {
        name: share_and_size(counts, moments, *map(OUTCOMES.index, pair))
        for name, pair in RATES.items()
    }
    return {name: wilson(*share) if share else None for name, share in shares.items()}


def by_class(metric_state: MetricState) -> list[dict[str, Estimate | None]]:
    if isinstance(metric_state, NoisedState):
        return [
            {name: noised.rate(metric_state, label, pair) for name, pair in RATES.items()}
            for label in range(len(metric_state.counts))
        ]
    counts, moments = metric_state.outcomes, metric_state.table("moments")
    return [rates(own, moments[label]) for label, own in enumerate(counts)]


def accuracy(metric_state: MetricState) -> Estimate | None:
    if isinstance(metric_state, NoisedState):
        return noised.accuracy(metric_state)
    confusion = metric_state.table("confusion")
    hits = confusion.trace(axis1=-2, axis2=-1).sum()
    counts = np.array([hits, confusion.sum() - hits])
    share = share_and_size(counts, metric_state.table("moments")[-1], 0, 1)
    return wilson(*share) if share else None


def balanced_accuracy(metric_state: MetricState) -> Estimate | None:
    if isinstance(metric_state, NoisedState):
        return noised.balanced_accuracy(metric_state)
    counts, moments = metric_state.outcomes, metric_state.table("moments")
    labels = metric_state.rankable() if metric_state.is_multi_label else range(len(counts))
    sides = ((0, 1), (3, 2))[: 1 + metric_state.is_multi_label]
    recalls = [share_and_size(counts[at], moments[at], *side) for at in labels for side in sides]
    if not any(recalls):
        return None
    shares, sizes = np.array([one for one in recalls if one]).T
    # Half an image of each kind, or a class that is all right or all wrong would seem certain.
    softened = (shares * sizes + 0.5) / (sizes + 1)
    variance = np.sum(softened * (1 - softened) / sizes) / len(shares) ** 2
    if metric_state.is_multi_label and isinstance(
        metric_state, Predictions
    ):  # findings go together
        sums = by_patient(metric_state.patients, balanced_influences([metric_state]))
        variance = max(variance, sums @ sums)
    elif metric_state.is_multi_label:  # sums do not tell how far, so take it that they do wholly
        variance *= len(labels)
    return wilson(shares.mean(), softened.mean() * (1 - softened.mean()) / variance)


def balanced_influences(sites: Sequence[Predictions]) -> np.ndarray:
    """How far each image moves the balanced accuracy, which is a mean of recalls."""
    labels = np.concatenate([site.labels for site in sites])
    hits = np.concatenate([site.predicted for site in sites]) == labels
    if labels.ndim == 2:  # each finding has two kinds of image
        both = labels.any(axis=0) & ~labels.all(axis=0)
        hits, labels = hits[:, both], labels[:, both] + 2 * np.arange(both.sum())
    kinds = np.unique(labels.ravel(), return_inverse=True)[1]
    recalls = np.bincount(kinds, hits.ravel()) / (counts := np.bincount(kinds))
    own = deviations(hits.ravel(), counts[kinds], recalls[kinds], recalls.mean())
    return np.asarray(own.reshape(len(hits), -1).sum(axis=1) / len(counts))


def auc(*sites: MetricState, labels: Sequence[int] | None = None) -> Estimate | None:
    """The mean one-against-rest area. Given several sites, it compares images within each alone."""
    if noised.is_noised(*sites):
        return noised.auc(noised.all_noised(sites), labels)
    weights = _pair_weights(sites, labels)
    if not weights.any():
        return None
    area, effects = _area_and_effects(sites, weights)
    if images := [site for site in sites if isinstance(site, Predictions)]:
        patients = np.concatenate([site.patients for site in images])
        sums = by_patient(patients, _by_image(images, effects))
        variance = float(sums @ sums)
    else:  # sums do not tell how a patient's images agree, so take it that they all do
        variance = _overlap(weights, sites) * sum(
            site.patient_size * np.sum(np.stack(site.ranking(label)[1:]) * effect**2)
            for site, own in zip(sites, effects, strict=True)
            for label, effect in own.items()
        )
    # No area varies more than a share of the smaller side would.
    sides = [np.minimum(s.counts, s.images - s.counts) / s.patient_size for s in sites]
    least = float(np.sum(sides, axis=0)[weights.any(axis=0)].min())
    size = area * (1 - area) / variance if variance > 1e-15 else least
    return wilson(area, max(size, least))


def auc_influences(sites: Sequence[Predictions]) -> np.ndarray:
    """How far each image moves the area. The squares of a patient's sums add up to its variance."""
    return _by_image(sites, _area_and_effects(sites, _pair_weights(sites))[1])


def by_patient(patients: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(np.unique(patients, return_inverse=True)[1], values)


def deviations(values: np.ndarray, count: np.ndarray, own: Any, overall: float) -> np.ndarray:
    """From the mean of their own kind. One that is alone would equal that, and seem certain."""
    centre = np.where(count > 1, own, overall)
    return np.asarray((values - centre) / np.sqrt(count * (count - 1)).clip(1))


def _area_and_effects(
    sites: Sequence[MetricState], weights: np.ndarray
) -> tuple[float, list[dict[int, np.ndarray]]]:
    """By site and class: what one other and one own image at each level does to the area."""
    strata = [(at, label, *_placements(sites[at], label)) for at, label in np.argwhere(weights)]
    area = float(sum(weights[at, label] * own for at, label, own, *_ in strata))
    effects: list[dict[int, np.ndarray]] = [{} for _ in sites]
    for at, label, own, placements, sizes in strata:
        effects[at][label] = weights[at, label] * deviations(placements, sizes, own, area)
    return area, effects


def _by_image(sites: Sequence[Predictions], effects: list[dict[int, np.ndarray]]) -> np.ndarray:
    influences = [np.zeros(len(site.labels)) for site in sites]
    for site, own, influence in zip(sites, effects, influences, strict=True):
        for label, effect in own.items():
            level = np.unique(site.logs[:, label], return_inverse=True)[1]
            influence += effect[has(site.labels, label).astype(int), level]
    return np.concatenate(influences)


def beats_chance(*sites: MetricState) -> bool:
    """Whether images are ranked better than by luck, within sites: van Elteren's test, at 97.5%.

    Knowing which classes a site usually sees is not knowing anything about an image.
    """
    if noised.is_noised(*sites):  # if the bins alone rank the images, ties do not matter
        binned = noised.auc(noised.all_noised(sites), with_ties=False)
        return bool(binned and binned.low > 50) or noised.beats_one_answer(noised.all_noised(sites))
    weights, variance = _pair_weights(sites), 0.0
    if not (area := auc(*sites)):
        return False
    if sites[0].is_multi_label:
        return area.low > 50
    for site, own in zip(sites, weights, strict=True):
        total = site.images
        pairs = (site.counts * (total - site.counts)).clip(1)
        variance += site.patient_size * np.sum(own**2 * (total + 1) / (12 * pairs))
    return bool(area.value / 100 - 0.5 > Z * np.sqrt(variance * _overlap(weights, sites)))


def _pair_weights(sites: Sequence[MetricState], labels: Sequence[int] | None = None) -> np.ndarray:
    """Shaped (sites, classes). They sum to 1, and each class that can be ranked counts alike."""
    counts = np.array([site.counts for site in sites], float)
    totals = np.array([[site.images] for site in sites], float)
    pairs = counts * (totals - counts) / (totals + 1)
    if labels is not None:
        pairs *= np.isin(np.arange(counts.shape[1]), labels)
    weights: np.ndarray = pairs / pairs.sum(axis=0).clip(1e-300) / max(1, pairs.any(axis=0).sum())
    return weights


def _overlap(weights: np.ndarray, sites: Sequence[MetricState]) -> float:
    """The classes' areas come from the same images. Of two classes, they are one and the same.

    Findings may all go together, and sums cannot tell.
    """
    classes = int(weights.any(axis=0).sum())
    return classes if sites[0].is_multi_label else classes / max(1, classes - 1)


def _placements(site: MetricState, label: int) -> tuple[float, np.ndarray, np.ndarray]:
    """DeLong's: the area; each level's share of pairs won, by side; and each side's images."""
    _, others, own = site.ranking(label)
    beaten = (others.cumsum() - others / 2) / others.sum()
    beating = 1 - (own.cumsum() - own / 2) / own.sum()
    sizes = np.array([[others.sum()], [own.sum()]], float)
    return own @ beaten / own.sum(), np.stack([beating, beaten]), sizes


def reliability_curve(metric_state: MetricState) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each tenth that has images: their mean confidence, how often it held, and how many."""
    images, held, confidence = (table := metric_state.table("reliability"))[:, table[0] > 0]
    return confidence / CONFIDENCE_UNITS / images, held / images, images


def calibration_error(metric_state: MetricState) -> float:
    confidence, held, images = reliability_curve(metric_state)
    return float(100 * images @ np.abs(confidence - held) / images.sum())


def curves(metric_state: MetricState, label: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The false-positive rate, the sensitivity and the precision, as the threshold falls."""
    _, others, own = metric_state.ranking(label)
    false, true = (np.concatenate([[0], side[::-1].cumsum()]) for side in (others, own))
    precision = np.concatenate([[1], true[1:] / (true + false)[1:]])
    return false / false[-1], true / true[-1], precision


HEADLINES: dict[str, Callable[[MetricState], Estimate | None]] = {
    "accuracy": accuracy,
    "balanced_accuracy": balanced_accuracy,
    "auc": auc,
}
