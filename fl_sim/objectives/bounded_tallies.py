"""A few small tables of counts to which each unit adds a bounded amount, so that they take noise.

A unit's images share a weight of 1. Labels are as in tallies.py.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from fl_sim.objectives import tallies
from fl_sim.privacy.gaussian import add_noise
from fl_sim.privacy.secure_random import Stream
from fl_sim.protocol.plan import Job
from fl_sim.protocol.privacy import NoisedTables
from fl_sim.protocol.sums import Counts

MOST_CLASSES = 100
"""Above it, the tables by class would be nothing but noise."""
_EDGES = np.array([-7, -3, -1.2, -0.4, 0, 0.4, 1.2, 3, 7])
"""The histograms' inner edges, in log odds above those of guessing."""
_BINS = len(_EDGES) + 1
_FOR_CHOOSING = {"balanced-accuracy": ("confusion",), "auc": ("ranks",)}


def table_names(job: Job, split: str) -> tuple[str, ...]:
    """Name the tables that a split sends. Validation sends only what `select-by` reads."""
    if len(job.classes) > MOST_CLASSES:
        return ("answers",)
    if split == "val":
        return ("answers", *_FOR_CHOOSING.get(job.settings.select_by, ()))
    return ("answers", "confusion", "ranks")


@dataclass(frozen=True)
class Layout:
    """The shapes of the tables, and the most that one unit can add to each.

    `answers` has the right and the wrong ones. `confusion` is as in tallies.py. `ranks` has, for
    each ranked class, a histogram of its odds in the other classes' images and in its own.
    """

    classes: int
    multi_label: bool

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(len(job.classes), job.settings.is_multi_label)

    @property
    def ranked(self) -> list[int]:
        """Of two classes, the second's histograms say it all."""
        return [1] if self.classes == 2 and not self.multi_label else list(range(self.classes))

    def shape(self, name: str) -> tuple[int, ...]:
        return {
            "answers": (2,),
            "confusion": tallies.shapes(self.classes, self.multi_label)["confusion"],
            "ranks": (len(self.ranked), 2, _BINS),
        }[name]

    def scale(self, name: str) -> np.ndarray:
        """Divided by this, cell by cell, what one unit adds to a table has a norm of at most 1."""
        scale = np.ones(self.shape(name))
        if self.multi_label and name != "answers":
            scale *= math.sqrt(self.classes)
        elif name == "ranks" and self.classes > 2:  # an image is one class's own, and no other's
            scale[:, 0], scale[:, 1] = math.sqrt(2 * (self.classes - 1)), math.sqrt(2)
        return scale

    def deviation(self, name: str, noise: float, tables: int) -> np.ndarray:
        """Size each cell's noise, for so many tables that share one release equally."""
        return np.asarray(self.scale(name) * noise * math.sqrt(tables))

    def tally(self, logits: np.ndarray, labels: np.ndarray, patients: np.ndarray) -> Counts:
        """Count exactly. The logits must be finite."""
        _, owner, sizes = np.unique(patients, return_inverse=True, return_counts=True)
        weights = 1 / sizes[owner]
        predicted = tallies.predictions(logits, self.multi_label)
        right = (predicted == labels).mean(axis=1) if self.multi_label else predicted == labels
        tables = {"answers": np.array([weights @ right, weights @ (1 - right)])}
        if self.classes > MOST_CLASSES:
            return tables
        confusion, ranks = np.zeros(self.shape("confusion")), np.zeros(self.shape("ranks"))
        if not self.multi_label:
            np.add.at(confusion, (labels, predicted), weights)
        logs = tallies.log_probabilities(logits, self.multi_label)
        for row, label in enumerate(self.ranked):
            is_own = tallies.has(labels, label).astype(int)
            np.add.at(ranks[row], (is_own, self._bins(np.exp(logs[:, label]))), weights)
            if self.multi_label:
                np.add.at(confusion[label], (is_own, predicted[:, label].astype(int)), weights)
        return tables | {"confusion": confusion, "ranks": ranks}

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

    def coarsened(self, sums: Counts) -> Counts:
        """Turn the exact sums of a site without a limit into these tables."""
        confusion, fine = sums["confusion"], sums["ranks"][self.ranked]
        right = confusion.trace(axis1=-2, axis2=-1).sum()
        per_image = self.classes if self.multi_label else 1
        bins = self._bins(tallies.lower_edges(fine.shape[-1]))
        ranks = np.stack([fine[..., bins == at].sum(axis=-1) for at in range(_BINS)], axis=-1)
        answers = np.array([right, confusion.sum() - right]) / per_image
        return {"answers": answers, "confusion": confusion.astype(float), "ranks": ranks}

    @property
    def lower_edges(self) -> np.ndarray:
        """The least probability in each bin of `ranks`."""
        guessing = 0 if self.multi_label else -math.log(self.classes - 1)
        return np.append(0, 1 / (1 + np.exp(-(_EDGES + guessing))))

    def _bins(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(np.searchsorted(self.lower_edges, probabilities, side="right") - 1)
