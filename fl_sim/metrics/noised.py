"""Scores from noised counts, with 95% intervals that include the noise.

No count is clamped before it has been summed, since clamping would bias the sum upwards.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fl_sim.metrics.confidence_intervals import Estimate, Z
from fl_sim.metrics.noised_tables import ClassLayout, Layout
from fl_sim.metrics.state import MetricState, Ranking, SummedState
from fl_sim.metrics.tables import OUTCOMES
from fl_sim.protocol.privacy import NoisedTables
from fl_sim.protocol.sums import Counts

_SHARES = np.linspace(0, 1, 4001)
"""The grid of proportions on which the ends of an interval are searched for."""
_MIN_SIGMAS = 2
"""A count is told apart from its noise if it exceeds this many standard deviations."""


@dataclass(frozen=True)
class NoisedState(MetricState):
    """The tables of metrics/noised_tables.py, which count units and not images."""

    layout: Layout
    tables: Counts
    variances: Counts
    """The variance of the noise in each entry."""

    @classmethod
    def received(cls, sent: NoisedTables, layout: Layout) -> Self:
        """Read what a site sent. Raise a ValueError or a KeyError unless each table fits."""
        tables = {name: np.reshape(flat, layout.shape(name)) for name, flat in sent.tables.items()}
        variances = {name: layout.deviation(name, sent.noise, len(tables)) ** 2 for name in tables}
        return cls(layout.task, layout, tables, variances)

    def table(self, name: str) -> np.ndarray:
        """Round a table to counts that can be shown. No score is computed from these."""
        return np.asarray(self.tables[name].clip(0).round().astype(np.int64))

    def ranking(self, label: int) -> Ranking:
        raise ValueError("noised histograms are too coarse for curves and thresholds")

    @cached_property
    def outcomes(self) -> np.ndarray:
        counts = self.classification.outcomes(self.tables["confusion"])
        return np.asarray(counts.clip(0).round().astype(np.int64))

    @property
    def images(self) -> int:
        return max(0, round(self.tables[self.layout.units_table].sum()))

    @property
    def patient_size(self) -> float:
        return 1.0


def is_noised(*sites: MetricState | None) -> bool:
    return any(isinstance(site, NoisedState) for site in sites)


def all_noised(sites: Sequence[MetricState]) -> list[NoisedState]:
    """Convert any exact sums among the sites' states to noised states with no variance."""
    layout = next(site.layout for site in sites if isinstance(site, NoisedState))

    def converted(site: MetricState) -> NoisedState:
        if isinstance(site, NoisedState):
            return site
        assert isinstance(site, SummedState)
        tables = {name: table / site.patient_size for name, table in layout.coarsened(site).items()}
        variances = {name: np.zeros(table.shape) for name, table in tables.items()}
        return NoisedState(layout.task, layout, tables, variances)

    return [converted(site) for site in sites]


def total(sites: Sequence[MetricState]) -> NoisedState:
    """Add up the tables that all the sites have. At least one site's state must be noised."""
    parts = all_noised(sites)
    names = [name for name in parts[0].tables if all(name in part.tables for part in parts)]
    tables = {name: np.sum([part.tables[name] for part in parts], axis=0) for name in names}
    variances = {name: np.sum([part.variances[name] for part in parts], axis=0) for name in names}
    return NoisedState(parts[0].task, parts[0].layout, tables, variances)


def accuracy(sums: NoisedState) -> Estimate | None:
    return _share(sums.tables["answers"], sums.variances["answers"], min_sigmas=0)


def mean_share(sums: NoisedState, name: str, row: int | None) -> Estimate | None:
    """Estimate one row's share in a table of pairs, or the mean of those that show through."""
    if name not in sums.tables:
        return None
    rows = range(len(sums.tables[name])) if row is None else [row]
    shares = [_share(sums.tables[name][at], sums.variances[name][at], _MIN_SIGMAS) for at in rows]
    known = list(filter(None, shares))
    return _mean(known, overlap=len(known)) if known else None


def rate(
    sums: NoisedState, label: int, pair: Sequence[str], min_sigmas: float = _MIN_SIGMAS
) -> Estimate | None:
    """Estimate the first's share of a pair of OUTCOMES in a class, unless noise drowns them."""
    columns = [OUTCOMES.index(name) for name in pair]
    counts = sums.classification.outcomes(sums.tables["confusion"])
    variances = sums.classification.outcomes(sums.variances["confusion"])
    return _share(counts[label, columns], variances[label, columns], min_sigmas)


def balanced_accuracy(sums: NoisedState) -> Estimate | None:
    """Average the recalls that stand clear of the noise, or all of them if fewer than two do."""
    if "confusion" not in sums.tables:
        return None
    layout = sums.layout
    pairs = sums.classification.recall_outcomes
    for min_sigmas in (_MIN_SIGMAS, 0):
        recalls = [
            rate(sums, label, pair, min_sigmas) for label in range(layout.classes) for pair in pairs
        ]
        known = [recall for recall in recalls if recall]
        if len(known) > 1:
            return _mean(known, overlap=sums.classification.recall_variance_inflation(len(known)))
    return None


def auc(
    sites: Sequence[NoisedState], labels: Sequence[int] | None = None, with_ties: bool = True
) -> Estimate | None:
    """Average the one-vs-rest AUCs, comparing units within each site.

    Two units in one bin count as a tie. `with_ties` widens the interval by all that those could
    change.
    """
    if not all("ranks" in site.tables for site in sites):
        return None
    layout = sites[0].layout
    assert isinstance(layout, ClassLayout)
    rows = range(len(layout.ranked)) if labels is None or len(layout.ranked) == 1 else labels
    # A mean over all the classes falls back on those that noise drowns, if it has no others.
    cutoffs = (_MIN_SIGMAS, 0) if labels is None else (_MIN_SIGMAS,)
    for min_sigmas in cutoffs:
        by_class = [_class_auc(sites, row, min_sigmas) for row in rows]
        areas = [area for area in by_class if area]
        if areas:
            overlap = layout.task.auc_variance_inflation(len(areas))
            value, low, high = _mean([estimate for estimate, _ in areas], overlap)
            ties = 50 * float(np.mean([tied for _, tied in areas])) if with_ties else 0
            return Estimate(value, max(0, low - ties), min(100, high + ties))
    return None


def informative(estimate: Estimate | None) -> Estimate | None:
    """Drop an estimate whose interval holds every value, since it is not worth showing."""
    return None if estimate and (estimate.low, estimate.high) == (0, 100) else estimate


def beats_chance(sites: Sequence[NoisedState]) -> bool:
    """Say whether the AUC or the balanced accuracy is above what any fixed answer could reach."""
    binned = auc(sites, with_ties=False)  # if the bins alone rank the images, ties do not matter
    if binned and binned.low > 50:
        return True
    known = [estimate for estimate in map(balanced_accuracy, sites) if estimate]
    return bool(known) and _mean(known, overlap=1).low > 50


def _class_auc(
    sites: Sequence[NoisedState], row: int, min_sigmas: float
) -> tuple[Estimate, float] | None:
    """Return one class's AUC and the share of its pairs that tie, unless noise drowns it."""
    # Each of these four has a row for each site, and a column for each bin.
    negatives, positives = np.stack([site.tables["ranks"][row] for site in sites], axis=1)
    negative_noise, positive_noise = np.stack([site.variances["ranks"][row] for site in sites], 1)
    if _is_drowned(negatives, negative_noise, min_sigmas):
        return None
    if _is_drowned(positives, positive_noise, min_sigmas):
        return None
    weights = 1 / np.array([[site.images + 1] for site in sites])  # van Elteren's
    n_negatives = negatives.sum(axis=1, keepdims=True)
    n_positives = positives.sum(axis=1, keepdims=True)
    pairs = float(np.sum(weights * n_negatives * n_positives))
    if pairs <= 0:
        return None
    negatives_below = negatives.cumsum(axis=1) - negatives / 2
    positives_above = n_positives - positives.cumsum(axis=1) + positives / 2
    concordant = float(np.clip(np.sum(weights * positives * negatives_below), 0, pairs))

    # This is the variance of concordant - share * pairs, for each share in turn.
    share = _SHARES[:, None, None]
    noise = positive_noise * (negatives_below - share * n_negatives) ** 2
    noise += negative_noise * (positives_above - share * n_positives) ** 2
    fewer = min(negatives.sum(), positives.sum())  # no AUC varies more than a share of these would
    sampling = pairs**2 * _SHARES * (1 - _SHARES) / fewer
    variances = sampling + np.sum(weights**2 * noise, axis=(1, 2))
    tied = float(np.clip(np.sum(weights * positives * negatives) / pairs, 0, 1))
    return _fieller(concordant, pairs, variances), tied


def _is_drowned(counts: np.ndarray, variances: np.ndarray, min_sigmas: float) -> bool:
    """Say whether the counts' total is at most `min_sigmas` standard deviations of its noise."""
    return bool(counts.sum() <= min_sigmas * np.sqrt(variances.sum()))


def _share(counts: np.ndarray, variances: np.ndarray, min_sigmas: float) -> Estimate | None:
    """Estimate the first count's share of the two. Without noise, the interval is Wilson's."""
    if _is_drowned(counts, variances, min_sigmas):
        return None
    hits, misses = counts.clip(0)
    sampling = (hits + misses) * _SHARES * (1 - _SHARES)
    noise = (1 - _SHARES) ** 2 * variances[0] + _SHARES**2 * variances[1]
    return _fieller(float(hits), float(hits + misses), sampling + noise)


def _fieller(part: float, whole: float, variances: np.ndarray) -> Estimate:
    """Compute Fieller's interval: the shares where part - share * whole is plausibly zero."""
    value = part / whole
    plausible = np.append(_SHARES[(part - _SHARES * whole) ** 2 <= Z**2 * variances], value)
    return Estimate(100 * value, 100 * float(plausible.min()), 100 * float(plausible.max()))


def _mean(estimates: Sequence[Estimate], overlap: float) -> Estimate:
    """Average estimates, adding their margins as variances add.

    `overlap` is the factor by which their correlation inflates the variance of the mean.
    """
    values, lows, highs = np.array(estimates).T

    def joint_margin(margins: np.ndarray) -> float:
        return float(np.sqrt(overlap * np.sum(margins**2))) / len(values)

    mean = float(values.mean())
    low = mean - joint_margin(values - lows)
    high = mean + joint_margin(highs - values)
    return Estimate(mean, max(0, low), min(100, high))
