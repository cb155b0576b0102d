"""One class for each image, trained by cross-entropy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fl_sim.data.selections import Selection
from fl_sim.objectives.objective import Objective
from fl_sim.protocol.plan import Scores

if TYPE_CHECKING:
    from torch import Tensor


class SingleLabel(Objective):
    score_names = ("accuracy", "loss", "balanced_accuracy", "macro_f1", "auc")

    def targets(self, images: Selection, classes: Sequence[str]) -> np.ndarray:
        return images.labels(classes)

    def loss(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn.functional import cross_entropy

        return cross_entropy(logits, targets)

    def score(self, logits: np.ndarray, targets: np.ndarray) -> Scores:
        return score(logits, targets)

    def probabilities(self, logits: "Tensor") -> "Tensor":
        return logits.softmax(dim=1)


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    logs: np.ndarray = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return logs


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
