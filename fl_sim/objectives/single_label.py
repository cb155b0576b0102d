"""One class for each image, trained by cross-entropy."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fl_sim.data.selections import Selection
from fl_sim.objectives import scoring, tallies
from fl_sim.objectives.objective import Objective
from fl_sim.objectives.tallies import log_probabilities
from fl_sim.protocol.plan import Scores
from fl_sim.protocol.sums import Counts

if TYPE_CHECKING:
    from torch import Tensor


class SingleLabel(Objective):
    def guessing_loss(self, classes: int) -> float:
        return math.log(classes)

    def targets(self, images: Selection, classes: Sequence[str]) -> np.ndarray:
        return images.labels(classes)

    def balancing_weights(self, targets: np.ndarray, classes: int) -> np.ndarray:
        counts = np.bincount(targets, minlength=classes)
        return np.asarray(len(targets) / np.count_nonzero(counts) / counts.clip(1), np.float32)

    def loss(self, logits: "Tensor", targets: "Tensor", weights: "Tensor | None") -> "Tensor":
        from torch.nn.functional import cross_entropy

        if weights is None:
            return cross_entropy(logits, targets)
        # PyTorch's own mean divides by the batch's weights, which undoes them in a small batch.
        return cross_entropy(logits, targets, weights, reduction="sum") / len(targets)

    def score(self, logits: np.ndarray, targets: np.ndarray) -> Scores:
        return score(logits, targets)

    def sum_shapes(self, classes: int) -> dict[str, tuple[int, ...]]:
        return tallies.shapes(classes, False) if classes <= scoring.MOST_CLASSES_SUMMED else {}

    def overall(self, sums: Counts, classes: Sequence[str]) -> dict[str, Any]:
        confusion = sums["confusion"]
        hits, actual = confusion.diagonal(), confusion.sum(axis=1)
        return {
            "accuracy": scoring.percent(hits.sum(), confusion.sum()),
            "balanced_accuracy": float(100 * np.mean(hits[actual > 0] / actual[actual > 0])),
            "auc": tallies.mean_area(sums["ranks"]),
            "confusion": confusion.tolist(),
            "per_class": scoring.per_class(confusion, classes),
        }

    def probabilities(self, logits: "Tensor") -> "Tensor":
        return logits.softmax(dim=1)


def score(logits: np.ndarray, labels: np.ndarray) -> Scores:
    """Classes that the split lacks are left out of the means, as scikit-learn leaves them."""
    scoring.require_finite(logits)
    classes, predicted, logs = logits.shape[1], logits.argmax(axis=1), log_probabilities(logits)
    actual = np.bincount(labels, minlength=classes)
    guessed = np.bincount(predicted, minlength=classes)
    hits = np.bincount(labels[predicted == labels], minlength=classes)
    present, involved = actual > 0, actual + guessed > 0
    return {
        "accuracy": float(100 * hits.sum() / len(labels)),
        "loss": float(-logs[np.arange(len(labels)), labels].mean()),
        "balanced_accuracy": float(100 * np.mean(hits[present] / actual[present])),
        "macro_f1": float(100 * np.mean(2 * hits[involved] / (actual + guessed)[involved])),
        "auc": scoring.mean_area(logs, labels, present & (actual < len(labels))),
    }
