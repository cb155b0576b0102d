"""The small tables of counts that a site with a privacy limit sends, with Gaussian noise.

Each unit adds a bounded amount to them. A unit is a patient, or an image if the data names no
patients, and its images share a weight of 1.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fl_sim.metrics import tables as exact_tables
from fl_sim.metrics.state import Predictions, SummedState
from fl_sim.privacy.gaussian import add_noise
from fl_sim.privacy.secure_random import Stream
from fl_sim.protocol.privacy import NoisedTables
from fl_sim.protocol.sums import Counts

if TYPE_CHECKING:
    from fl_sim.tasks.classification import Classification
    from fl_sim.tasks.task import Task

MAX_CLASSES = 100
"""With more classes than this, the tables by class would be nothing but noise."""
_EDGES = np.array([-7, -3, -1.2, -0.4, 0, 0.4, 1.2, 3, 7])
"""The histograms' inner edges, in log odds above those of guessing."""
_BINS = len(_EDGES) + 1
_TABLES_BY_SELECTION_METRIC = {"balanced-accuracy": ("confusion",), "auc": ("ranks",)}


@dataclass(frozen=True)
class Layout(ABC):
    """The shapes of a task's tables, and the most that one unit can add to each."""

    units_table: ClassVar[str] = "answers"
    """The table whose sum is the number of units."""

    task: "Task"
    classes: int

    @abstractmethod
    def names(self, split: str, select_by: str) -> tuple[str, ...]:
        """Name the tables that a split sends. Validation sends only what `select-by` reads."""

    @abstractmethod
    def shape(self, name: str) -> tuple[int, ...]: ...

    @abstractmethod
    def scale(self, name: str) -> np.ndarray:
        """Return each entry's scale. Divided by it, what a unit adds has L2 norm 1 at most."""

    @abstractmethod
    def tally(self, predictions: Predictions) -> Counts:
        """Count without noise. The logits must be finite, and `patients` must number the units."""

    @abstractmethod
    def coarsened(self, sums: SummedState) -> Counts:
        """Turn the exact sums of a site without a limit into these tables."""

    def deviation(self, name: str, noise: float, tables: int) -> np.ndarray:
        """Return each entry's standard deviation, if so many tables share one release equally."""
        return np.asarray(self.scale(name) * noise * math.sqrt(tables))

    def noised(
        self, tables: Counts, names: tuple[str, ...], noise: float, stream: Stream
    ) -> NoisedTables:
        """Release the named tables as one Gaussian mechanism. A table that is absent is zero."""
        released = {}
        for name in names:
            exact = tables.get(name, np.zeros(self.shape(name)))
            values = add_noise(exact, self.deviation(name, noise, len(names)), 1, stream)
            released[name] = values.round(3).ravel().tolist()
        return NoisedTables(noise=noise, tables=released)


@dataclass(frozen=True)
class ClassLayout(Layout):
    """A classifier's tables.

    `answers` counts the right and the wrong predictions. `confusion` is the task's confusion table.
    `ranks` has two histograms of each ranked class's odds: in negative and in positive images.
    """

    task: "Classification"

    def names(self, split: str, select_by: str) -> tuple[str, ...]:
        if self.classes > MAX_CLASSES:
            return ("answers",)
        if split == "val":
            return ("answers", *_TABLES_BY_SELECTION_METRIC.get(select_by, ()))
        return ("answers", "confusion", "ranks")

    @property
    def ranked(self) -> list[int]:
        return self.task.roc_classes(self.classes)

    def shape(self, name: str) -> tuple[int, ...]:
        return {
            "answers": (2,),
            "confusion": self.task.confusion_shape(self.classes),
            "ranks": (len(self.ranked), 2, _BINS),
        }[name]

    def scale(self, name: str) -> np.ndarray:
        scale = np.ones(self.shape(name))
        if name == "confusion":
            scale *= self.task.confusion_l2_sensitivity(self.classes)
        if name == "ranks":
            scale[:, 0], scale[:, 1] = self.task.histogram_l2_divisors(self.classes)
        return scale

    def tally(self, predictions: Predictions) -> Counts:
        _, units, sizes = np.unique(predictions.patients, return_inverse=True, return_counts=True)
        weights = 1 / sizes[units]
        hits = predictions.hits
        labels = predictions.labels
        tables = {"answers": np.array([weights @ hits, weights @ (1 - hits)])}
        if self.classes > MAX_CLASSES:
            return tables
        confusion = self.task.confusion(predictions.predicted, labels, self.classes, weights)
        ranks = np.zeros(self.shape("ranks"))
        for row, label in enumerate(self.ranked):
            is_positive = self.task.has_class(labels, label).astype(int)
            bins = self._bins(np.exp(predictions.log_probabilities[:, label]))
            np.add.at(ranks[row], (is_positive, bins), weights)
        return tables | {"confusion": confusion, "ranks": ranks}

    def coarsened(self, sums: SummedState) -> Counts:
        fine = sums.table("ranks")[self.ranked]
        bins = self._bins(exact_tables.lower_edges(fine.shape[-1]))
        ranks = np.stack([fine[..., bins == i].sum(axis=-1) for i in range(_BINS)], axis=-1)
        answers = self.task.right_and_wrong(sums.outcomes)
        decisions_per_image = max(1, answers.sum()) / max(1, sums.images)
        confusion = sums.table("confusion").astype(float)
        return {"answers": answers / decisions_per_image, "confusion": confusion, "ranks": ranks}

    @property
    def lower_edges(self) -> np.ndarray:
        """The least probability in each bin of `ranks`."""
        guessing = -math.log(self.task.choices_per_decision(self.classes) - 1)
        return np.append(0, 1 / (1 + np.exp(-(_EDGES + guessing))))

    def _bins(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(np.searchsorted(self.lower_edges, probabilities, side="right") - 1)
