"""A metric's state: how a model did on some examples, as each one's output or as sums."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self, cast

import numpy as np

from fl_sim.metrics import tables
from fl_sim.protocol.sums import Counts

if TYPE_CHECKING:
    from fl_sim.tasks.classification import Classification
    from fl_sim.tasks.task import Task


class Ranking(NamedTuple):
    """The numbers of negative and of positive images at each of a class's probabilities."""

    probabilities: np.ndarray
    """The probabilities, in rising order. Several may have been rounded to 0 or to 1."""
    negatives: np.ndarray
    positives: np.ndarray


class Threshold(NamedTuple):
    """The rule that an image is positive if some classes' probabilities sum to at least a value."""

    labels: tuple[int, ...]
    probability: float

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Take the likeliest of those classes for a positive image, and of the others if not."""
        is_positive_class = np.isin(np.arange(probabilities.shape[1]), self.labels)
        is_called = probabilities[:, is_positive_class].sum(axis=1) >= self.probability
        is_allowed = is_called[:, None] == is_positive_class
        return np.asarray(np.where(is_allowed, probabilities, -1).argmax(axis=1))


@dataclass(frozen=True)
class MetricState(ABC):
    """All that is known of how a model did on some examples."""

    task: "Task"

    @abstractmethod
    def table(self, name: str) -> np.ndarray:
        """Return one of the tables that the task's metrics define."""

    @property
    def images(self) -> int:
        return self.task.count_examples(self)

    @property
    def patient_size(self) -> float:
        """The mean number of images that an image's patient has."""
        return self.task.patient_size(self)

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of images of each class."""
        return self.task.class_sizes(self)

    # The rest is for the tasks that classify.

    @property
    def classification(self) -> "Classification":
        return cast("Classification", self.task)

    @abstractmethod
    def ranking(self, label: int) -> Ranking:
        """Order the images by the probability that they were given of one class."""

    @cached_property
    def outcomes(self) -> np.ndarray:
        """Each class's true positives, false negatives, false positives and true negatives."""
        return self.classification.outcomes(self.table("confusion"))

    def classes_with_auc(self) -> list[int]:
        """List the classes that have both positive and negative images."""
        return np.flatnonzero((self.counts > 0) & (self.counts < self.images)).tolist()

    def never_predicted(self) -> np.ndarray:
        """Mark the classes that some images have, and that the model predicts for none."""
        tp, fn, fp, _ = self.outcomes.T
        return np.asarray((fn > 0) & (tp + fp == 0))


@dataclass(frozen=True)
class SummedState(MetricState):
    """Tables that were added up over examples, and that show no one example's result."""

    tables: Counts

    def table(self, name: str) -> np.ndarray:
        return self.tables[name]

    def ranking(self, label: int) -> Ranking:
        negatives, positives = self.tables["ranks"][label]
        is_filled = (negatives + positives) > 0
        probabilities = tables.lower_edges(len(positives))
        return Ranking(probabilities[is_filled], negatives[is_filled], positives[is_filled])


@dataclass(frozen=True)
class Predictions(MetricState):
    """Each example's output and target. They stay on the machine that holds the examples."""

    logits: np.ndarray
    """Each example's row of `Task.kept_outputs`. A map of logits is reduced to measurements."""
    labels: np.ndarray
    indices: np.ndarray
    """Each example's position in the image cache."""
    patients: np.ndarray
    """A number for each example, which is shared by those that an interval counts as one."""
    threshold: Threshold | None = None
    """The rule that makes the predictions, if it is not the task's own."""

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(
            parts[0].task,
            np.concatenate([part.logits for part in parts]),
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.indices for part in parts]),
            np.concatenate([part.patients for part in parts]),
            parts[0].threshold,
        )

    def subset(self, rows: np.ndarray) -> Self:
        return replace(
            self,
            logits=self.logits[rows],
            labels=self.labels[rows],
            indices=self.indices[rows],
            patients=self.patients[rows],
        )

    @property
    def images(self) -> int:
        return len(self.labels)

    @property
    def patient_size(self) -> float:
        sizes = sum_by_patient(self.patients, np.ones(self.images))
        return float(sizes @ sizes / self.images)

    @property
    def outputs(self) -> int:
        """The number of the model's outputs, which for a classifier is that of the classes."""
        return self.task.count_outputs(self.logits)

    @cached_property
    def _tables(self) -> Counts:
        return {}

    def table(self, name: str) -> np.ndarray:
        for metric in self.task.metrics_with_tables:
            if name not in self._tables and name in metric.table_shapes(self.task, self.outputs):
                self._tables.update(metric.tables(self))
        return self._tables[name]

    # The rest is for the tasks that classify.

    @cached_property
    def log_probabilities(self) -> np.ndarray:
        return self.classification.log_probabilities(self.logits)

    @cached_property
    def log_odds(self) -> np.ndarray:
        return self.classification.log_odds(self.logits)

    @cached_property
    def predicted(self) -> np.ndarray:
        if self.threshold:
            return self.threshold.decide(np.exp(self.log_probabilities))
        return self.classification.predict(self.logits)

    @cached_property
    def outcomes(self) -> np.ndarray:
        # With very many classes, a confusion matrix would not fit in memory.
        return self.classification.count_outcomes(self.predicted, self.labels, self.outputs)

    @property
    def hits(self) -> np.ndarray:
        """The share of each image's decisions that are right."""
        is_right = self.predicted == self.labels
        return np.asarray(is_right.reshape(self.images, -1).mean(axis=1))

    def ranking(self, label: int) -> Ranking:
        levels, level = np.unique(self.log_odds[:, label], return_inverse=True)
        is_positive = self.classification.has_class(self.labels, label)
        cells = np.bincount(2 * level + is_positive, minlength=2 * len(levels))
        return Ranking(np.exp(-np.logaddexp(0, -levels)), cells[0::2], cells[1::2])


def pooled(states: Sequence[MetricState]) -> MetricState:
    """Join exact states into that of all their examples. metrics/noised.py joins noised ones."""
    if len(states) == 1:
        return states[0]
    summed = [state for state in states if isinstance(state, SummedState)]
    if not summed:
        return Predictions.joined([state for state in states if isinstance(state, Predictions)])
    totals = {name: np.sum([state.table(name) for state in states], 0) for name in summed[0].tables}
    return SummedState(states[0].task, totals)


def patient_sizes(states: Sequence[MetricState]) -> list[float]:
    """Return each client's `patient_size`, counting a patient's images at the other clients too."""
    predictions = [state for state in states if isinstance(state, Predictions)]
    if len(predictions) < len(states) or len(states) == 1:
        return [state.patient_size for state in states]
    patients, images = np.unique(Predictions.joined(predictions).patients, return_counts=True)
    return [
        float(images[np.searchsorted(patients, state.patients)].mean()) for state in predictions
    ]


def count_patients(states: Sequence[MetricState]) -> float:
    sizes = patient_sizes(states)
    return sum(state.images / size for state, size in zip(states, sizes, strict=True))


def patient_counts(states: Sequence[MetricState]) -> tuple[np.ndarray, np.ndarray]:
    """Count patients in place of images: by client and class, and in a column by client."""
    sizes = np.array(patient_sizes(states))[:, None]
    by_class = np.array([state.counts for state in states])
    totals = np.array([[state.images] for state in states])
    return by_class / sizes, totals / sizes


def sum_by_patient(patients: np.ndarray, values: np.ndarray) -> np.ndarray:
    owners = np.unique(patients, return_inverse=True)[1]
    return np.bincount(owners, values)


def mean_by_patient(patients: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Average a matrix's rows for each patient, in the order of the patients' numbers."""
    _, owners, sizes = np.unique(patients, return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), rows.shape[1]))
    np.add.at(sums, owners, rows)
    return np.asarray(sums / sizes[:, None])
