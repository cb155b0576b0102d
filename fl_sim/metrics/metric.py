"""The base class of the metrics, and the metrics that are a mean over the examples."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fl_sim.metrics.confidence_intervals import Estimate, Z
from fl_sim.metrics.state import MetricState, Predictions, count_patients, pooled, sum_by_patient
from fl_sim.protocol.sums import Counts

if TYPE_CHECKING:
    from fl_sim.tasks.task import Task

Shapes = dict[str, tuple[int, ...]]

_FIXED_POINT = 2**20
"""Real numbers are summed as multiples of its inverse, so that no order changes a bit."""


@dataclass(frozen=True)
class Metric(ABC):
    """A score with a name, a unit and a direction, computed from a state that adds up."""

    name: str
    """The metric's key in a run's files, such as `balanced_accuracy`."""
    words: str
    """The metric's name in a sentence, such as "balanced accuracy"."""
    unit: str = "%"
    higher_is_better: bool = True
    needs_every_class: bool = False
    """If true, validation pools the clients' examples, because a small client lacks classes."""
    reveals_counts: bool = False
    """Whether its value can be solved for small counts, so that `min-count` withholds it."""

    def table_shapes(self, task: "Task", outputs: int) -> Shapes:
        """Name and shape the tables of this metric's state, whatever the number of examples."""
        return {}

    def tables(self, predictions: Predictions) -> Counts:
        """Compute those tables. They hold integers, and add up over batches and over clients."""
        return {}

    @abstractmethod
    def value(self, state: MetricState) -> float | None:
        """Compute the score, or return None if these examples do not define it."""

    def estimate(self, *sites: MetricState) -> Estimate | None:
        """Compute the score of the sites together with its 95% interval, if it has one."""
        return None

    def influences(self, sites: Sequence[Predictions]) -> np.ndarray | None:
        """Compute how far each example moves the score, if two models can be compared on it."""
        return None

    def is_comparable(self, ours: Sequence[MetricState], theirs: Sequence[MetricState]) -> bool:
        """Say whether two models' scores are over the same examples."""
        return True

    def informative_patients(self, sites: Sequence[MetricState]) -> float:
        """Count the patients on whom the score mostly rests."""
        return count_patients(sites)

    def revealed_counts(self, state: MetricState) -> list[int]:
        """List the counts of examples that the score and its interval could be solved for."""
        return []

    @property
    def bounds(self) -> tuple[float, float]:
        return (0, 100) if self.unit == "%" else (-np.inf, np.inf)

    @property
    def title(self) -> str:
        return self.words[0].upper() + self.words[1:]

    def number(self, value: float | None) -> str:
        """Write a value without its unit, as in a table."""
        if value is None:
            return "n/a"
        return f"{value:.1f}" if self.unit == "%" else f"{value:.4g}"

    def text(self, value: float | None) -> str:
        """Write a value with its unit, as in a sentence."""
        if value is None:
            return "n/a"
        separator = "" if self.unit in ("%", "") else " "
        return self.number(value) + separator + self.unit

    @property
    def axis_label(self) -> str:
        return f"{self.words}, {self.unit}" if self.unit else self.words

    # A task's headline metric has these keys in metrics.jsonl and summary.json.

    @property
    def mean_key(self) -> str:
        return f"{self.name}_mean"

    @property
    def std_key(self) -> str:
        return f"{self.name}_std"

    @property
    def worst_key(self) -> str:
        return f"{self.name}_worst"

    @property
    def val_key(self) -> str:
        return f"val_{self.name}"

    @property
    def target_key(self) -> str:
        return f"target_{self.name}"

    @property
    def by_client_key(self) -> str:
        return f"{self.name}_by_client"


@dataclass(frozen=True, kw_only=True)
class MeanMetric(Metric):
    """The mean of a number that each example has, such as its absolute error."""

    per_example: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """A function from a model's outputs and the targets to one number for each example."""

    def table_shapes(self, task: "Task", outputs: int) -> Shapes:
        return {self.name: (2,)}

    def tables(self, predictions: Predictions) -> Counts:
        """Return the sum of the examples' numbers, and how many there are."""
        numbers = self._numbers(predictions)
        total = np.rint(numbers * _FIXED_POINT).astype(np.int64).sum()
        return {self.name: np.array([total, len(numbers)])}

    def value(self, state: MetricState) -> float | None:
        if isinstance(state, Predictions):
            return float(self._numbers(state).mean())
        total, count = state.table(self.name)
        return float(total / _FIXED_POINT / count) if count else None

    def estimate(self, *sites: MetricState) -> Estimate | None:
        """Return the normal interval over patients. It needs each example's number."""
        state = pooled(sites)
        if not isinstance(state, Predictions):
            return None
        by_patient = sum_by_patient(state.patients, self.influences([state]))
        patients = len(by_patient)
        if patients < 2:
            return None
        margin = Z * float(np.sqrt(by_patient @ by_patient * patients / (patients - 1)))
        mean = float(self._numbers(state).mean())
        low, high = np.clip([mean - margin, mean + margin], *self.bounds).tolist()
        return Estimate(mean, low, high)

    def influences(self, sites: Sequence[Predictions]) -> np.ndarray:
        numbers = np.concatenate([self._numbers(site) for site in sites])
        return np.asarray((numbers - numbers.mean()) / len(numbers))

    def _numbers(self, predictions: Predictions) -> np.ndarray:
        return np.asarray(self.per_example(predictions.logits, predictions.labels), np.float64)


@dataclass(frozen=True)
class Loss(Metric):
    """The task's loss. It has no table, so it is known only where the outputs are."""

    def value(self, state: MetricState) -> float | None:
        return state.task.mean_loss(state) if isinstance(state, Predictions) else None


LOSS = Loss("loss", "loss", unit="", higher_is_better=False)
