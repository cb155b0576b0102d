"""The arithmetic that the objectives' scores share."""

from collections.abc import Sequence

import numpy as np

from fl_sim.objectives import tallies

MOST_CLASSES_SUMMED = 1000


def require_finite(logits: np.ndarray) -> None:
    if not np.isfinite(logits).all():
        raise FloatingPointError("the model's outputs are not finite; lower `lr`")


def percent(part: int, whole: int) -> float | None:
    return float(100 * part / whole) if whole else None


def per_class(confusion: np.ndarray, classes: Sequence[str]) -> dict[str, dict[str, float | None]]:
    return {
        name: {"sensitivity": percent(tp, tp + fn), "specificity": percent(tn, tn + fp)}
        for name, (tp, fn, fp, tn) in zip(classes, tallies.outcomes(confusion), strict=True)
    }


def mean_area(confidence: np.ndarray, labels: np.ndarray, rankable: np.ndarray) -> float | None:
    ranked = np.flatnonzero(rankable).tolist()
    areas = [_area(confidence[:, c], tallies.has(labels, c)) for c in ranked]
    return 100 * float(np.mean(areas)) if areas else None


def _area(confidence: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive outranks a negative, with a tie counting half."""
    negatives = np.sort(confidence[~positive])
    below, not_above = (
        np.searchsorted(negatives, confidence[positive], side) for side in ("left", "right")
    )
    return float((below + not_above).mean() / (2 * len(negatives)))
