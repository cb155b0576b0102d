"""Any number of findings in each image: a yes or no for each, trained by binary cross-entropy."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fl_sim.data.selections import Selection
from fl_sim.objectives import scoring, tallies
from fl_sim.objectives.objective import Objective
from fl_sim.protocol.plan import Scores
from fl_sim.protocol.sums import Counts

if TYPE_CHECKING:
    from torch import Tensor


class MultiLabel(Objective):
    def guessing_loss(self, classes: int) -> float:
        return math.log(2)

    def targets(self, images: Selection, classes: Sequence[str]) -> np.ndarray:
        return images.label_matrix(classes).astype(np.float32)

    def balancing_weights(self, targets: np.ndarray, classes: int) -> np.ndarray:
        """Two rows: for the images without each finding, and for those with it."""
        sides = np.stack([(1 - targets).sum(axis=0), targets.sum(axis=0)])
        return np.asarray(
            len(targets) / np.count_nonzero(sides, axis=0) / sides.clip(1), np.float32
        )

    def loss(self, logits: "Tensor", targets: "Tensor", weights: "Tensor | None") -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        each = None if weights is None else weights[0].lerp(weights[1], targets)
        return binary_cross_entropy_with_logits(logits, targets, each)

    def score(self, logits: np.ndarray, targets: np.ndarray) -> Scores:
        scoring.require_finite(logits)
        confusion = tallies.confusion(tallies.predictions(logits, True), targets, logits.shape[1])
        tp, fn, fp, tn = tallies.outcomes(confusion).T
        involved = tp + fn + fp > 0
        f1 = 2 * tp[involved] / (2 * tp + fn + fp)[involved]
        return _accuracies(confusion) | {
            "loss": float(np.logaddexp(0, logits * (1 - 2 * targets.astype(np.float64))).mean()),
            "macro_f1": float(100 * f1.mean()) if len(f1) else None,
            "auc": scoring.mean_area(logits, targets, (tp + fn > 0) & (fp + tn > 0)),
        }

    def sum_shapes(self, classes: int) -> dict[str, tuple[int, ...]]:
        return tallies.shapes(classes, True) if classes <= scoring.MOST_CLASSES_SUMMED else {}

    def overall(self, sums: Counts, classes: Sequence[str]) -> dict[str, Any]:
        return _accuracies(sums["confusion"]) | {
            "auc": tallies.mean_area(sums["ranks"]),
            "confusion": sums["confusion"].tolist(),
            "per_class": scoring.per_class(sums["confusion"], classes),
        }

    def probabilities(self, logits: "Tensor") -> "Tensor":
        return logits.sigmoid()


def _accuracies(confusion: np.ndarray) -> dict[str, Any]:
    """Means over the findings. One that every image has, or none, has no balanced accuracy."""
    right, actual = confusion.diagonal(axis1=1, axis2=2), confusion.sum(axis=2)
    both = actual.all(axis=1)
    return {
        "accuracy": scoring.percent(right.sum(), actual.sum()),
        "balanced_accuracy": float(100 * np.mean(right[both] / actual[both]))
        if both.any()
        else None,
    }
