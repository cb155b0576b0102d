"""A client's scores, computed where its images are, so that only these few numbers travel."""

import numpy as np

from fl_sim.plan import Scores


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
    return Scores(
        accuracy=100 * hits.sum() / len(labels),
        loss=-logs[np.arange(len(labels)), labels].mean(),
        balanced_accuracy=100 * np.mean(hits[present] / actual[present]),
        macro_f1=100 * np.mean(2 * hits[involved] / (actual + guessed)[involved]),
        auc=100 * float(np.mean(areas)) if areas else None,
    )


def _area_under_curve(confidence: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive outranks a negative, with a tie counting half."""
    negatives = np.sort(confidence[~positive])
    below, not_above = (
        np.searchsorted(negatives, confidence[positive], side) for side in ("left", "right")
    )
    return float((below + not_above).mean() / (2 * len(negatives)))
