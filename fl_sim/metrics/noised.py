"""Scores from noised counts, with 95% intervals that include the noise.

No count is clamped before it has been summed, since clamping would bias the sum upwards.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fl_sim.metrics.confidence_intervals import Estimate, Z
from fl_sim.metrics.noised_tables import Layout
from fl_sim.metrics.state import MetricState, Ranking, SummedState
from fl_sim.metrics.tables import OUTCOMES
from fl_sim.protocol.privacy import NoisedTables
from fl_sim.protocol.sums import Counts

_SHARES = np.linspace(0, 1, 4001)
_CLEAR = 2
"""A count stands clear of its noise from this many standard deviations."""


@dataclass(frozen=True)
class NoisedState(MetricState):
    """The tables of metrics/noised_tables.py, which count units and not images."""

    layout: Layout
    tables: Counts
    variances: Counts
    """The variance of the noise in each cell."""

    @classmethod
    def received(cls, sent: NoisedTables, layout: Layout) -> Self:
        """Raise a ValueError or a KeyError unless each table has its shape."""
        tables = {name: np.reshape(one, layout.shape(name)) for name, one in sent.tables.items()}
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
        return max(0, round(self.tables["answers"].sum()))

    @property
    def patient_size(self) -> float:
        return 1.0


def is_noised(*sites: MetricState | None) -> bool:
    return any(isinstance(site, NoisedState) for site in sites)


def all_noised(sites: Sequence[MetricState]) -> list[NoisedState]:
    """Put the exact sums among them, of which there may be some, into the same form."""
    layout = next(site.layout for site in sites if isinstance(site, NoisedState))

    def converted(site: MetricState) -> NoisedState:
        if isinstance(site, NoisedState):
            return site
        assert isinstance(site, SummedState)
        tables = {k: one / site.patient_size for k, one in layout.coarsened(site).items()}
        return NoisedState(
            layout.task, layout, tables, {k: np.zeros(one.shape) for k, one in tables.items()}
        )

    return [converted(site) for site in sites]


def total(sites: Sequence[MetricState]) -> NoisedState:
    parts = all_noised(sites)
    names = [name for name in parts[0].tables if all(name in one.tables for one in parts)]
    tables = {name: np.sum([one.tables[name] for one in parts], axis=0) for name in names}
    variances = {name: np.sum([one.variances[name] for one in parts], axis=0) for name in names}
    return NoisedState(parts[0].task, parts[0].layout, tables, variances)


def accuracy(sums: NoisedState) -> Estimate | None:
    return _share(sums.tables["answers"], sums.variances["answers"], least=0)


def rate(
    sums: NoisedState, label: int, pair: Sequence[str], least: float = _CLEAR
) -> Estimate | None:
    """Estimate the share of one of two OUTCOMES in a class, unless noise drowns them."""
    cells = [OUTCOMES.index(name) for name in pair]
    counts = sums.classification.outcomes(sums.tables["confusion"])
    variances = sums.classification.outcomes(sums.variances["confusion"])
    return _share(counts[label, cells], variances[label, cells], least)


def balanced_accuracy(sums: NoisedState) -> Estimate | None:
    """Average the recalls that stand clear of the noise, or all of them if fewer than two do."""
    if "confusion" not in sums.tables:
        return None
    layout = sums.layout
    pairs = layout.task.recall_outcomes
    for least in (_CLEAR, 0):
        recalls = [rate(sums, at, pair, least) for at in range(layout.classes) for pair in pairs]
        known = [one for one in recalls if one]
        if len(known) > 1:
            return _mean(known, overlap=layout.task.recall_overlap(len(known)))
    return None


def auc(
    sites: Sequence[NoisedState], labels: Sequence[int] | None = None, with_ties: bool = True
) -> Estimate | None:
    """Average the one-against-rest areas, comparing units within each site.

    Two units in one bin count as a tie. `with_ties` widens the interval by all that those could
    change.
    """
    if not all("ranks" in site.tables for site in sites):
        return None
    layout = sites[0].layout
    rows = range(len(layout.ranked)) if labels is None or len(layout.ranked) == 1 else labels
    for least in (_CLEAR, 0) if labels is None else (_CLEAR,):
        areas = [area for row in rows if (area := _area(sites, row, least))]
        if areas:
            overlap = layout.task.auc_overlap(len(areas))
            value, low, high = _mean([area for area, _ in areas], overlap)
            ties = 50 * float(np.mean([tied for _, tied in areas])) if with_ties else 0
            return Estimate(value, max(0, low - ties), min(100, high + ties))
    return None


def informative(estimate: Estimate | None) -> Estimate | None:
    """An interval that holds every value leaves no figure worth showing."""
    return None if estimate and (estimate.low, estimate.high) == (0, 100) else estimate


def beats_chance(sites: Sequence[NoisedState]) -> bool:
    """Say whether the AUC or the balanced accuracy is above what any fixed answer could reach."""
    binned = auc(sites, with_ties=False)  # if the bins alone rank the images, ties do not matter
    if binned and binned.low > 50:
        return True
    known = [one for site in sites if (one := balanced_accuracy(site))]
    return bool(known) and _mean(known, overlap=1).low > 50


def _area(sites: Sequence[NoisedState], row: int, least: float) -> tuple[Estimate, float] | None:
    """Return one class's area, and the share of its pairs that tie."""
    others, own = np.stack([site.tables["ranks"][row] for site in sites], axis=1)
    noise_of_others, noise_of_own = np.stack([site.variances["ranks"][row] for site in sites], 1)
    for counts, variances in ((others, noise_of_others), (own, noise_of_own)):
        if counts.sum() <= least * np.sqrt(variances.sum()):
            return None
    weights = 1 / np.array([[site.images + 1] for site in sites])  # van Elteren's
    n_others, n_own = (one.sum(axis=1, keepdims=True) for one in (others, own))
    pairs = float(np.sum(weights * n_others * n_own))
    if pairs <= 0:
        return None
    below = others.cumsum(axis=1) - others / 2
    above = n_own - own.cumsum(axis=1) + own / 2
    won = float(np.clip(np.sum(weights * own * below), 0, pairs))
    # The variance that the noise gives to won - share * pairs, for each share in turn.
    share = _SHARES[:, None, None]
    noise = noise_of_own * (below - share * n_others) ** 2
    noise += noise_of_others * (above - share * n_own) ** 2
    fewer = min(others.sum(), own.sum())  # no area varies more than a share of these would
    sampling = pairs**2 * _SHARES * (1 - _SHARES) / fewer
    variances = sampling + np.sum(weights**2 * noise, axis=(1, 2))
    tied = float(np.clip(np.sum(weights * own * others) / pairs, 0, 1))
    return _ratio(won, pairs, variances), tied


def _share(counts: np.ndarray, variances: np.ndarray, least: float) -> Estimate | None:
    """Estimate the first count's share of the two, which is Wilson's interval without noise."""
    if counts.sum() <= least * np.sqrt(variances.sum()):
        return None
    hits, misses = counts.clip(0)
    sampling = (hits + misses) * _SHARES * (1 - _SHARES)
    noise = (1 - _SHARES) ** 2 * variances[0] + _SHARES**2 * variances[1]
    return _ratio(float(hits), float(hits + misses), sampling + noise)


def _ratio(part: float, whole: float, variances: np.ndarray) -> Estimate:
    """Fieller's interval: every share for which part - share * whole is within chance of zero."""
    value = part / whole
    plausible = np.append(_SHARES[(part - _SHARES * whole) ** 2 <= Z**2 * variances], value)
    return Estimate(100 * value, 100 * float(plausible.min()), 100 * float(plausible.max()))


def _mean(estimates: Sequence[Estimate], overlap: float) -> Estimate:
    """Join the intervals as variances add. `overlap` is the factor by which they go together."""
    values, lows, highs = np.array(estimates).T
    mean = float(values.mean())
    down, up = (
        float(np.sqrt(overlap * np.sum(reach**2))) / len(values)
        for reach in (values - lows, highs - values)
    )
    return Estimate(mean, max(0, mean - down), min(100, mean + up))
