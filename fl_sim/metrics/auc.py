"""The area under the ROC curve, with DeLong's interval, and the curves themselves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from fl_sim.metrics import noised, tables
from fl_sim.metrics.confidence_intervals import Estimate, Z, deviations, wilson
from fl_sim.metrics.metric import Metric, Shapes
from fl_sim.metrics.state import (
    MetricState,
    Predictions,
    Ranking,
    patient_counts,
    patient_sizes,
    sum_by_patient,
)
from fl_sim.protocol.sums import Counts

if TYPE_CHECKING:
    from fl_sim.tasks.task import Task

Effects = list[dict[int, np.ndarray]]
"""By site and class, how far a negative and a positive image at each level move the area."""


@dataclass(frozen=True)
class AreaUnderCurve(Metric):
    """The mean one-against-rest AUC of the classes that have positive and negative images."""

    label: int | None = None
    """The one class to score, if not all."""

    def table_shapes(self, task: "Task", outputs: int) -> Shapes:
        return {"ranks": (outputs, 2, tables.rank_bins(outputs))}

    def tables(self, predictions: Predictions) -> Counts:
        return {"ranks": tables.ranks(predictions)}

    def value(self, state: MetricState) -> float | None:
        areas = [_area(state.ranking(label)) for label in self._scored_classes(state)]
        return 100 * float(np.mean(areas)) if areas else None

    def _scored_classes(self, state: MetricState) -> list[int]:
        return [label for label in state.classes_with_auc() if self.label in (None, label)]

    def of_class(self, label: int) -> "AreaUnderCurve":
        return replace(self, label=label)

    def estimate(self, *sites: MetricState) -> Estimate | None:
        """Compare images within each site alone."""
        labels = None if self.label is None else [self.label]
        if noised.is_noised(*sites):
            return noised.auc(noised.all_noised(sites), labels)
        weights = _pair_weights(sites, labels)
        if not weights.any():
            return None
        area, effects = _area_and_effects(sites, weights)
        variance = _variance(sites, weights, effects)
        # An AUC varies no more than a proportion of its smaller side would.
        positives, patients = patient_counts(sites)
        smaller = np.minimum(positives, patients - positives)
        least = float(np.sum(smaller, axis=0)[weights.any(axis=0)].min())
        size = area * (1 - area) / variance if variance > 1e-15 else least
        return wilson(area, max(size, least))

    def influences(self, sites: Sequence[Predictions]) -> np.ndarray:
        labels = None if self.label is None else [self.label]
        _, effects = _area_and_effects(sites, _pair_weights(sites, labels))
        return np.asarray(100 * _effects_by_image(sites, effects))

    def text(self, value: float | None) -> str:
        return self.number(value)  # an area is not written with a percent sign

    def informative_patients(self, sites: Sequence[MetricState]) -> float:
        if self.label is None:
            return sites[0].classification.minority_patients(sites, within_sites=True)
        positives, patients = patient_counts(sites)
        return float(np.minimum(positives, patients - positives)[:, self.label].sum())

    def revealed_counts(self, state: MetricState) -> list[int]:
        counts = state.counts[self._scored_classes(state)]
        return [*counts, *(state.images - counts)]


AUC = AreaUnderCurve("auc", "AUC", needs_every_class=True)


def beats_chance(*sites: MetricState) -> bool:
    """Say whether images are ranked better than by luck within each site, at the 97.5% level.

    It is within sites because a model can learn a site's usual classes without seeing an image.
    """
    if noised.is_noised(*sites):
        return noised.beats_chance(noised.all_noised(sites))
    area = AUC.estimate(*sites)
    return area is not None and sites[0].classification.is_above_chance(area, sites)


def passes_van_elteren(area: Estimate, sites: Sequence[MetricState]) -> bool:
    """Test the area against a half by van Elteren's test, which is Wilcoxon's within sites."""
    weights = _pair_weights(sites)
    variance = 0.0
    for site, size, site_weights in zip(sites, patient_sizes(sites), weights, strict=True):
        pairs = (site.counts * (site.images - site.counts)).clip(1)
        variance += size * np.sum(site_weights**2 * (site.images + 1) / (12 * pairs))
    return bool(area.value / 100 - 0.5 > Z * np.sqrt(variance * _overlap(weights, sites)))


def curves(state: MetricState, label: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the false-positive rate, the sensitivity and the precision, as the threshold falls."""
    _, negatives, positives = state.ranking(label)
    false = np.append(0, negatives[::-1].cumsum())
    true = np.append(0, positives[::-1].cumsum())
    precision = np.append(1, true[1:] / (true + false)[1:])
    return false / false[-1], true / true[-1], precision


def _area(ranking: Ranking) -> float:
    """Compute the chance that a positive image outranks a negative one. A tie counts half."""
    _, negatives, positives = ranking
    pairs_won = positives @ _count_below(negatives)
    return float(pairs_won / positives.sum() / negatives.sum())


def _count_below(counts: np.ndarray) -> np.ndarray:
    return np.asarray(counts.cumsum() - counts / 2)


def _area_and_effects(sites: Sequence[MetricState], weights: np.ndarray) -> tuple[float, Effects]:
    rankings = {(site, label): sites[site].ranking(label) for site, label in np.argwhere(weights)}
    areas = {stratum: _area(ranking) for stratum, ranking in rankings.items()}
    mean_area = float(sum(weights[stratum] * area for stratum, area in areas.items()))
    effects: Effects = [{} for _ in sites]
    for (site, label), (_, negatives, positives) in rankings.items():
        # These are DeLong's placements: the share of its pairs that each image has in order.
        of_negatives = 1 - _count_below(positives) / positives.sum()
        of_positives = _count_below(negatives) / negatives.sum()
        placements = np.stack([of_negatives, of_positives])
        sizes = np.array([[negatives.sum()], [positives.sum()]], float)
        effect = deviations(placements, sizes, areas[site, label], mean_area)
        effects[site][label] = weights[site, label] * effect
    return mean_area, effects


def _variance(sites: Sequence[MetricState], weights: np.ndarray, effects: Effects) -> float:
    predictions = [site for site in sites if isinstance(site, Predictions)]
    if predictions:
        patients = np.concatenate([site.patients for site in predictions])
        by_patient = sum_by_patient(patients, _effects_by_image(predictions, effects))
        return float(by_patient @ by_patient)
    # Sums do not tell how far a patient's images agree, so assume that they always do.
    variance = 0.0
    for site, site_effects in zip(sites, effects, strict=True):
        for label, effect in site_effects.items():
            _, negatives, positives = site.ranking(label)
            variance += site.patient_size * np.sum(np.stack([negatives, positives]) * effect**2)
    return variance * _overlap(weights, sites)


def _effects_by_image(sites: Sequence[Predictions], effects: Effects) -> np.ndarray:
    by_site = []
    for site, site_effects in zip(sites, effects, strict=True):
        influence = np.zeros(site.images)
        for label, effect in site_effects.items():
            level = np.unique(site.log_odds[:, label], return_inverse=True)[1]
            is_positive = site.classification.has_class(site.labels, label)
            influence += effect[is_positive.astype(int), level]
        by_site.append(influence)
    return np.concatenate(by_site)


def _pair_weights(sites: Sequence[MetricState], labels: Sequence[int] | None = None) -> np.ndarray:
    """Weigh each site and class, so that the sum is 1 and all rankable classes count alike."""
    counts = np.array([site.counts for site in sites], float)
    totals = np.array([[site.images] for site in sites], float)
    pairs = counts * (totals - counts) / (totals + 1)
    if labels is not None:
        pairs *= np.isin(np.arange(counts.shape[1]), labels)
    classes_with_auc = max(1, pairs.any(axis=0).sum())
    return np.asarray(pairs / pairs.sum(axis=0).clip(1e-300) / classes_with_auc)


def _overlap(weights: np.ndarray, sites: Sequence[MetricState]) -> float:
    return sites[0].classification.auc_variance_inflation(int(weights.any(axis=0).sum()))
