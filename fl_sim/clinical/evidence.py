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


class Evidence(ABC):
    """Its tables are those of objectives/tallies.py."""

    @abstractmethod
    def table(self, name: str) -> np.ndarray: ...

    @abstractmethod
    def ranking(self, label: int) -> Ranking: ...

    @property
    def counts(self) -> np.ndarray:
        """The images of each class."""
        counts: np.ndarray = self.table("confusion").sum(axis=1)
        return counts

    @property
    def patient_size(self) -> float:
        """The number of images that an image's patient has, on average."""
        return float(self.table("moments")[-1].sum() / self.counts.sum())

    def rankable(self) -> list[int]:
        """The classes that have both images of their own and others."""
        return np.flatnonzero((self.counts > 0) & (self.counts < self.counts.sum())).tolist()


@dataclass(frozen=True)
class Sums(Evidence):
    tables: Counts

    def table(self, name: str) -> np.ndarray:
        return self.tables[name]

    def ranking(self, label: int) -> Ranking:
        others, own = self.tables["ranks"][label]
        filled = (others + own) > 0
        return Ranking(tallies.lower_edges(len(own))[filled], others[filled], own[filled])


@dataclass(frozen=True)
class Predictions(Evidence):
    logits: np.ndarray
    labels: np.ndarray
    indices: np.ndarray
    patients: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        names = [one.name for one in fields(cls)]
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))

    @cached_property
    def logs(self) -> np.ndarray:
        return tallies.log_probabilities(self.logits)

    @cached_property
    def predicted(self) -> np.ndarray:
        predicted: np.ndarray = self.logits.argmax(axis=1)
        return predicted

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.labels, minlength=self.logits.shape[1])

    @cached_property
    def _moments(self) -> np.ndarray:
        return tallies.moments(self.predicted, self.labels, self.patients, self.logits.shape[1])

    def table(self, name: str) -> np.ndarray:
        if name == "confusion":
            return tallies.confusion(self.predicted, self.labels, self.logits.shape[1])
        return self._moments if name == "moments" else tallies.reliability(self.logs, self.labels)

    def ranking(self, label: int) -> Ranking:
        levels, level = np.unique(self.logs[:, label], return_inverse=True)
        cells = np.bincount(2 * level + (self.labels == label), minlength=2 * len(levels))
        return Ranking(np.exp(levels), cells[0::2], cells[1::2])


@dataclass(frozen=True)
class Findings:
    """One run's, on its clients' test images."""

    classes: tuple[str, ...]
    overall: Evidence
    clients: dict[str, Evidence]
    validation: Evidence | None = None
    """Of all the validation images together."""
    target: Evidence | None = None
    own_validation: dict[str, Evidence] = field(default_factory=dict)
    """By client, where each image's result is known."""
    personal: bool = False
    """Whether each client has a model of its own."""
