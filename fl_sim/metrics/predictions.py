"""What is known of how a model fared on some images: each one's result, or only sums."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fl_sim.objectives import tallies
from fl_sim.protocol.sums import Counts


class Ranking(NamedTuple):
    """The images at each of a class's probabilities, in rising order."""

    probabilities: np.ndarray
    others: np.ndarray
    own: np.ndarray


class MetricState(ABC):
    """Its tables are those of objectives/tallies.py."""

    @abstractmethod
    def table(self, name: str) -> np.ndarray: ...

    @abstractmethod
    def ranking(self, label: int) -> Ranking: ...

    @property
    def is_multi_label(self) -> bool:
        return self.table("confusion").ndim == 3

    @property
    def is_binary(self) -> bool:
        return len(self.counts) == 2 and not self.is_multi_label

    @cached_property
    def outcomes(self) -> np.ndarray:
        return tallies.outcomes(self.table("confusion"))

    @cached_property
    def counts(self) -> np.ndarray:
        """The images of each class."""
        return np.asarray(self.outcomes[:, 0] + self.outcomes[:, 1])

    @property
    def images(self) -> int:
        return int(self.outcomes[0].sum())

    @property
    def patient_size(self) -> float:
        """The number of images that an image's patient has, on average."""
        return float(self.table("moments")[0].sum() / self.images)

    def rankable(self) -> list[int]:
        """The classes that have both images of their own and others."""
        return np.flatnonzero((self.counts > 0) & (self.counts < self.images)).tolist()


@dataclass(frozen=True)
class SummedState(MetricState):
    tables: Counts

    def table(self, name: str) -> np.ndarray:
        return self.tables[name]

    def ranking(self, label: int) -> Ranking:
        others, own = self.tables["ranks"][label]
        filled = (others + own) > 0
        return Ranking(tallies.lower_edges(len(own))[filled], others[filled], own[filled])


@dataclass(frozen=True)
class Predictions(MetricState):
    logits: np.ndarray
    labels: np.ndarray
    indices: np.ndarray
    patients: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        names = [one.name for one in fields(cls)]
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))

    @property
    def is_multi_label(self) -> bool:
        return self.labels.ndim == 2

    @cached_property
    def logs(self) -> np.ndarray:
        return tallies.log_probabilities(self.logits, self.is_multi_label)

    @cached_property
    def predicted(self) -> np.ndarray:
        return tallies.predictions(self.logits, self.is_multi_label)

    @property
    def hits(self) -> np.ndarray:
        """The share of each image's answers that are right."""
        return np.asarray(
            (self.predicted == self.labels).reshape(len(self.labels), -1).mean(axis=1)
        )

    @cached_property
    def _moments(self) -> np.ndarray:
        return tallies.moments(self.predicted, self.labels, self.patients, self.logits.shape[1])

    def table(self, name: str) -> np.ndarray:
        if name == "confusion":
            return tallies.confusion(self.predicted, self.labels, self.logits.shape[1])
        return self._moments if name == "moments" else tallies.reliability(self.logs, self.labels)

    def ranking(self, label: int) -> Ranking:
        levels, level = np.unique(self.logs[:, label], return_inverse=True)
        cells = np.bincount(2 * level + tallies.has(self.labels, label), minlength=2 * len(levels))
        return Ranking(np.exp(levels), cells[0::2], cells[1::2])


@dataclass(frozen=True)
class EvaluationResults:
    """One run's, on its clients' test images."""

    classes: tuple[str, ...]
    overall: MetricState
    clients: dict[str, MetricState]
    validation: MetricState | None = None
    """Of all the validation images together."""
    target: MetricState | None = None
    own_validation: dict[str, MetricState] = field(default_factory=dict)
    """By client."""
    personal: bool = False
    """Whether each client has a model of its own."""
