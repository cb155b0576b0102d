"""Dice and the other scores of masks. Each is a mean over the examples that define it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from fl_sim.metrics import noised
from fl_sim.metrics.confidence_intervals import Estimate, effective_size, wilson
from fl_sim.metrics.mask_measurements import Measurements
from fl_sim.metrics.metric import Metric, Shapes
from fl_sim.metrics.noised_tables import Layout
from fl_sim.metrics.state import MetricState, Predictions, SummedState, pooled
from fl_sim.protocol.sums import Counts

if TYPE_CHECKING:
    from fl_sim.tasks.task import Task

_FIXED_POINT = 2**16
"""Real numbers are summed as multiples of its inverse, so that no order changes a bit."""


class Scored(NamedTuple):
    """Each example's number for each structure, and whether that example counts in its mean."""

    values: np.ndarray
    counts: np.ndarray


@dataclass(frozen=True, kw_only=True)
class MaskMetric(Metric):
    """The mean of a number over the examples, for each structure, and then over the structures.

    Its table sums, over the patients, the outer product of a vector with itself. The vector is 1,
    the patient's total for each structure, and their number of examples for each. That gives the
    means, and their variance with each patient as one observation.
    """

    per_example: Callable[[Measurements], Scored]
    structure: int | None = None
    """The one structure to score, counted from 0 without the background."""

    def of_structure(self, structure: int | None) -> Self:
        return replace(self, structure=structure)

    def table_shapes(self, task: "Task", outputs: int) -> Shapes:
        return {self.name: (2 * outputs - 1,) * 2}

    def scored(self, predictions: Predictions) -> Scored:
        values, counts = self.per_example(Measurements(predictions.logits))
        return Scored(np.where(counts, values, 0), counts.astype(float))

    def tables(self, predictions: Predictions) -> Counts:
        patients, owners = np.unique(predictions.patients, return_inverse=True)
        by_example = np.hstack(self.scored(predictions))
        vectors = np.zeros((len(patients), by_example.shape[1]))
        np.add.at(vectors, owners, by_example)
        table = np.zeros((1 + by_example.shape[1],) * 2, np.int64)
        for vector in np.insert(vectors, 0, 1, axis=1):
            table += np.rint(np.outer(vector, vector) * _FIXED_POINT).astype(np.int64)
        return {self.name: table}

    def sums(self, state: MetricState) -> tuple[np.ndarray, np.ndarray]:
        """Return each structure's total, and the number of examples that it is over."""
        totals, counts = np.split(state.table(self.name)[0, 1:] / _FIXED_POINT, 2)
        return totals, counts

    def _weights(self, counts: np.ndarray) -> np.ndarray:
        """Give each structure's total the weight that it has in the score."""
        is_scored = counts > 0
        if self.structure is not None:
            is_scored &= np.arange(len(counts)) == self.structure
        return np.asarray(is_scored / counts.clip(1) / max(1, is_scored.sum()))

    def _means(self, totals: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Give the mean from which each structure's examples are measured."""
        return np.asarray(totals / counts.clip(1))

    def value(self, state: MetricState) -> float | None:
        if noised.is_noised(state):
            estimate = self.estimate(state)
            return estimate.value if estimate else None
        totals, counts = self.sums(state)
        weights = self._weights(counts)
        return float(np.clip(weights @ totals, *self.bounds)) if weights.any() else None

    def estimate(self, *sites: MetricState) -> Estimate | None:
        if noised.is_noised(*sites):
            return noised.mean_share(noised.total(sites), self.name, self.structure)
        state = pooled(sites)
        value = self.value(state)
        if value is None:
            return None
        totals, counts = self.sums(state)
        weights = self._weights(counts)
        gradient = np.concatenate([[0], weights, -weights * self._means(totals, counts)])
        variance = max(0, gradient @ state.table(self.name) @ gradient / _FIXED_POINT)
        interval = self._interval(value, variance, self.informative_patients([state]))
        return self._widened(interval, state, np.flatnonzero(weights)) if interval else None

    def _widened(self, interval: Estimate, state: MetricState, structures: np.ndarray) -> Estimate:
        """Allow for a structure whose few examples all scored alike, and so seem to be certain."""
        if len(structures) == 1:
            return interval
        own = [self.of_structure(structure).estimate(state) for structure in structures.tolist()]
        counts = self.sums(state)[1]
        shares = (self._weights(counts) * counts)[structures]
        known = [share * np.array(one) for share, one in zip(shares, own, strict=True) if one]
        values, lows, highs = np.reshape(known, (-1, 3)).T
        value, low, high = interval
        low = min(low, value - float(np.linalg.norm(values - lows)))
        return Estimate(
            value, max(0, low), max(high, value + float(np.linalg.norm(highs - values)))
        )

    def _interval(self, value: float, variance: float, patients: float) -> Estimate | None:
        if self.unit == "%":
            share = value / 100
            return wilson(share, effective_size(share, variance / 100**2, patients))
        if patients < 2:
            return None
        from scipy.special import stdtrit  # `predict` reads these metrics, and needs no SciPy

        margin = float(stdtrit(patients - 1, 0.975) * np.sqrt(variance * patients / (patients - 1)))
        return Estimate(value, max(0, value - margin), value + margin)

    def informative_patients(self, sites: Sequence[MetricState]) -> float:
        """Count the patients who are in the mean, less for the inequality of their weights."""
        if noised.is_noised(*sites):
            return noised.total(sites).images
        state = pooled(sites)
        weights = self._weights(self.sums(state)[1])
        squares = state.table(self.name)[-len(weights) :, -len(weights) :] / _FIXED_POINT
        return float(1 / (weights @ squares @ weights)) if weights.any() else 0

    def is_comparable(self, ours: Sequence[MetricState], theirs: Sequence[MetricState]) -> bool:
        """Require equal counts, or a model would gain in HD95 by missing the hard cases."""
        if noised.is_noised(*ours, *theirs):
            return True
        return np.array_equal(self.sums(pooled(ours))[1], self.sums(pooled(theirs))[1])

    def influences(self, sites: Sequence[Predictions]) -> np.ndarray:
        values, counts = self.scored(Predictions.joined(sites))
        sizes = counts.sum(axis=0)
        means = self._means(values.sum(axis=0), sizes)
        return np.asarray((values - means * counts) @ self._weights(sizes))

    def revealed_counts(self, state: MetricState) -> list[int]:
        return [round(count) for count in self.sums(state)[1]]


@dataclass(frozen=True, kw_only=True)
class MaskRate(MaskMetric):
    """The share of some examples in which an event occurs, over all the structures together."""

    reveals_counts: bool = True

    def _weights(self, counts: np.ndarray) -> np.ndarray:
        is_scored = super()._weights(counts) > 0
        return np.asarray(is_scored / max(1, counts[is_scored].sum()))

    def _means(self, totals: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return np.full(len(totals), self._weights(counts) @ totals)

    def events(self, state: MetricState) -> tuple[int, int]:
        """Count the events, and the examples in which they could have occurred."""
        totals, counts = self.sums(state)
        chosen = self._weights(counts) > 0
        return round(totals[chosen].sum() / 100), round(counts[chosen].sum())

    def revealed_counts(self, state: MetricState) -> list[int]:
        totals, counts = self.sums(state)
        return [round(count) for count in (*(totals / 100), *(counts - totals / 100))]


def _dice(masks: Measurements) -> Scored:
    return Scored(200 * masks.overlap / (masks.predicted + masks.true).clip(1), masks.true > 0)


def _iou(masks: Measurements) -> Scored:
    union = masks.predicted + masks.true - masks.overlap
    return Scored(100 * masks.overlap / union.clip(1), masks.true > 0)


def _hd95(masks: Measurements) -> Scored:
    return Scored(masks.hd95, (masks.true > 0) & (masks.hd95 >= 0))


def _misses(masks: Measurements) -> Scored:
    return Scored(100 * (masks.predicted == 0), masks.true > 0)


def _false_alarms(masks: Measurements) -> Scored:
    return Scored(100 * (masks.predicted > 0), masks.true == 0)


def _dice_of_everything(masks: Measurements) -> Scored:
    return Scored(200 * masks.true / (masks.pixels + masks.true).clip(1), masks.true > 0)


def _every_example(masks: Measurements) -> Scored:
    return Scored(np.zeros_like(masks.true), np.ones_like(masks.true))


DICE = MaskMetric("dice", "Dice", needs_every_class=True, per_example=_dice)
IOU = MaskMetric("iou", "IoU", per_example=_iou)
HD95 = MaskMetric("hd95", "HD95", unit="", higher_is_better=False, per_example=_hd95)
MISSES = MaskRate("miss_rate", "miss rate", higher_is_better=False, per_example=_misses)
FALSE_ALARMS = MaskRate(
    "false_alarm_rate", "false alarm rate", higher_is_better=False, per_example=_false_alarms
)
DICE_OF_EVERYTHING = MaskMetric("dice_of_everything", "Dice", per_example=_dice_of_everything)
"""The Dice of marking the whole image, which takes no skill."""
EXAMPLES = MaskMetric("examples", "examples", per_example=_every_example)
"""Its table counts the examples and the patients."""


@dataclass(frozen=True)
class MaskLayout(Layout):
    """The tables that a site with a privacy limit sends for masks.

    `structures` counts the units with a structure, and those with none. The others have a row for
    each structure, to which a unit adds its mean score as a share, and one minus that.
    """

    units_table = "structures"

    def names(self, split: str, select_by: str) -> tuple[str, ...]:
        return (self.units_table, DICE.name, *([FALSE_ALARMS.name] if split == "test" else ()))

    def shape(self, name: str) -> tuple[int, ...]:
        return (2,) if name == self.units_table else (self.classes - 1, 2)

    def scale(self, name: str) -> np.ndarray:
        return np.full(
            self.shape(name), 1 if name == self.units_table else np.sqrt(self.classes - 1)
        )

    def tally(self, predictions: Predictions) -> Counts:
        units = np.unique(predictions.patients, return_inverse=True)[1]
        tables, counted = {}, {}
        for metric in (DICE, FALSE_ALARMS):
            totals, counts = np.zeros((2, units.max() + 1, self.classes - 1))
            scored = metric.scored(predictions)
            np.add.at(totals, units, scored.values / 100)
            np.add.at(counts, units, scored.counts)
            shares = (totals / counts.clip(1)).sum(axis=0)
            counted[metric.name] = counts > 0
            tables[metric.name] = np.column_stack([shares, (counts > 0).sum(axis=0) - shares])
        has_structure = counted[DICE.name].any(axis=1)
        return tables | {
            self.units_table: np.array([has_structure.sum(), (~has_structure).sum()], float)
        }

    def coarsened(self, sums: SummedState) -> Counts:
        tables = {}
        for metric in (DICE, FALSE_ALARMS):
            totals, counts = metric.sums(sums)
            tables[metric.name] = np.column_stack([totals / 100, counts - totals / 100])
        with_structure = DICE.sums(sums)[1].max()
        return tables | {self.units_table: np.array([with_structure, sums.images - with_structure])}
