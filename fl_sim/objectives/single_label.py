"""One class for each image, trained by cross-entropy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fl_sim.data.selections import Selection
from fl_sim.objectives import tallies
from fl_sim.objectives.objective import Objective
from fl_sim.objectives.tallies import log_probabilities
from fl_sim.protocol.plan import Scores
from fl_sim.protocol.sums import Counts

if TYPE_CHECKING:
    from torch import Tensor


_MOST_CLASSES_SUMMED = 1000


class SingleLabel(Objective):
    score_names = ("accuracy", "loss", "balanced_accuracy", "macro_f1", "auc")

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
        return tallies.shapes(classes) if classes <= _MOST_CLASSES_SUMMED else {}

    def sums(self, logits: np.ndarray, targets: np.ndarray, patients: np.ndarray) -> Counts:
        return tallies.tally(logits, targets, patients)

    def overall(self, sums: Counts, classes: Sequence[str]) -> dict[str, Any]:
        confusion = sums["confusion"]
        total, hits, actual = confusion.sum(), confusion.diagonal(), confusion.sum(axis=1)
        rejections = total - actual - confusion.sum(axis=0) + hits
        areas = [
            (own @ (others.cumsum() - others / 2)) / (own.sum() * others.sum())
            for others, own in sums["ranks"]
            if own.any() and others.any()
        ]
        return {
            "accuracy": _percent(hits.sum(), total),
            "balanced_accuracy": float(100 * np.mean(hits[actual > 0] / actual[actual > 0])),
            "auc": 100 * float(np.mean(areas)) if areas else None,
            "confusion": confusion.tolist(),
            "per_class": {
                name: {
                    "sensitivity": _percent(hits[label], actual[label]),
                    "specificity": _percent(rejections[label], total - actual[label]),
                }
                for label, name in enumerate(classes)
            },
        }

    def probabilities(self, logits: "Tensor") -> "Tensor":
        return logits.softmax(dim=1)


def _percent(part: int, whole: int) -> float | None:
    return float(100 * part / whole) if whole else None


def score(logits: np.ndarray, labels: np.ndarray) -> Scores:
    """Classes that the split lacks are left out of the means, as scikit-learn leaves them."""
    if not np.isfinite(logits).all():
        raise FloatingPointError("the model's outputs are not finite; lower `lr`")
    classes, predicted, logs = logits.shape[1], logits.argmax(axis=1), log_probabilities(logits)
    actual = np.bincount(labels, minlength=classes)
    guessed = np.bincount(predicted, minlength=classes)
    hits = np.bincount(labels[predicted == labels], minlength=classes)
    present, involved = actual > 0, actual + guessed > 0
    areas = [
        _area_under_curve(logs[:, c], labels == c)
        for c in np.flatnonzero(present & (actual < len(labels)))
    ]
    return {
        "accuracy": float(100 * hits.sum() / len(labels)),
        "loss": float(-logs[np.arange(len(labels)), labels].mean()),
        "balanced_accuracy": float(100 * np.mean(hits[present] / actual[present])),
        "macro_f1": float(100 * np.mean(2 * hits[involved] / (actual + guessed)[involved])),
        "auc": 100 * float(np.mean(areas)) if areas else None,
    }


def _area_under_curve(confidence: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive outranks a negative, with a tie counting half."""
    negatives = np.sort(confidence[~positive])
    below, not_above = (
        np.searchsorted(negatives, confidence[positive], side) for side in ("left", "right")
    )
    return float((below + not_above).mean() / (2 * len(negatives)))
