"""The largest gaps between subgroups, with intervals that allow for having looked at them all."""

from collections.abc import Mapping, Sequence
from itertools import permutations
from statistics import NormalDist
from typing import NamedTuple

from fl_sim.metrics.breakdown import GroupRow
from fl_sim.metrics.confidence_intervals import Estimate, Z, newcombe, wilson
from fl_sim.metrics.metric import Metric

RowsByColumn = Mapping[str, Mapping[str, GroupRow]]


class Gap(NamedTuple):
    """How much worse one subgroup of a column scores than another."""

    column: str
    metric: Metric
    worse: str
    better: str
    scores: tuple[float, float]
    """The scores of the worse and of the better subgroup."""
    size: Estimate

    @property
    def is_clear(self) -> bool:
        return self.size.low > 0

    def warning(self) -> str:
        worse, better = map(self.metric.text, self.scores)
        size, low, high = map(self.metric.number, self.size)
        return (
            f"the {self.metric.words} is clearly worse where {self.column} is '{self.worse}': "
            f"{worse}, against {better} for '{self.better}'. The gap is {size} ({low} to {high})."
        )


def largest_gaps(columns: RowsByColumn, metrics: Sequence[Metric]) -> list[Gap]:
    """Find each column's largest gap in each metric, or its clearest if any is clear.

    The intervals are Bonferroni's over every pair of subgroups, in every column and metric. So
    where no subgroup differs, at most one report in twenty has a clear gap.
    """
    families = {
        (column, metric): {
            value: row.estimates[metric.name]
            for value, row in rows.items()
            if metric.name in row.compared
        }
        for column, rows in columns.items()
        for metric in metrics
    }
    pairs = sum(len(scores) * (len(scores) - 1) // 2 for scores in families.values())
    z = NormalDist().inv_cdf(1 - 0.025 / max(1, pairs))
    largest = []
    for (column, metric), scores in families.items():
        widened = {value: _widened(score, z, metric) for value, score in scores.items()}
        gaps = [_gap(column, metric, widened, *pair) for pair in permutations(scores, 2)]
        if gaps:
            largest.append(max(gaps, key=lambda gap: (max(0, gap.size.low), gap.size.value)))
    return largest


def clearest_by_column(gaps: Sequence[Gap]) -> list[Gap]:
    """Choose the one gap of each column to warn of, if it has a clear one."""
    clear = sorted((gap for gap in gaps if gap.is_clear), key=lambda gap: gap.size.low)
    return list({gap.column: gap for gap in clear}.values())


def _gap(column: str, metric: Metric, scores: dict[str, Estimate], worse: str, better: str) -> Gap:
    higher, lower = (better, worse) if metric.higher_is_better else (worse, better)
    size = newcombe(scores[higher], scores[lower])
    return Gap(column, metric, worse, better, (scores[worse].value, scores[better].value), size)


def _widened(score: Estimate, z: float, metric: Metric) -> Estimate:
    """Turn a 95% interval into one of `z` standard errors."""
    value, low, high = score
    if metric.unit != "%" or low == high:
        return Estimate(value, value - (value - low) * z / Z, value + (high - value) * z / Z)
    # Near 0 and 100, Wilson's margin grows faster than z, so go back to the effective size.
    share, limit = value / 100, max(low, high, key=lambda end: abs(end - value)) / 100
    size = Z**2 * limit * (1 - limit) / (share - limit) ** 2
    return wilson(share, max(size, 1e-6), z)
