"""The tables of counts from which a classifier is scored. They add up, and list no image."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from fl_sim.metrics.state import Predictions

OUTCOMES = ("tp", "fn", "fp", "tn")
_MAX_LOG_ODDS = 5000


def moments(predictions: "Predictions") -> np.ndarray:
    """Sum v v' over the patients for each class, where v counts a patient's OUTCOMES.

    This tells how alike the results of one patient's images are, which an interval must know. An
    extra last row is for all classes, and its first two outcomes are a right and a wrong answer.
    """
    task, labels, predicted = predictions.classification, predictions.labels, predictions.predicted
    owners = np.unique(predictions.patients, return_inverse=True)[1]
    cells = len(OUTCOMES) * (owners.max(initial=0) + 1)

    def products(outcomes: np.ndarray) -> np.ndarray:
        counts = np.bincount((len(OUTCOMES) * owners + outcomes.T).ravel(), minlength=cells)
        by_patient = counts.reshape(-1, len(OUTCOMES))
        return np.asarray(by_patient.T @ by_patient)

    rows = []
    for label in range(predictions.outputs):
        is_negative = ~task.has_class(labels, label)
        is_predicted_negative = ~task.has_class(predicted, label)
        rows.append(products(2 * is_negative + is_predicted_negative))
    rows.append(products(predicted != labels))
    return np.stack(rows)


def ranks(predictions: "Predictions") -> np.ndarray:
    """Make two histograms of each class's log odds: in its negative and in its positive images."""
    task, classes = predictions.classification, predictions.outputs
    bins = rank_bins(classes)
    # The bins are narrow where a model is unsure, and still differ where it is very sure.
    place = (np.arcsinh(predictions.log_odds) / np.arcsinh(_MAX_LOG_ODDS) + 1) / 2
    bin_numbers = (place * bins).clip(0, bins - 1).astype(np.int64)
    is_positive = np.column_stack([task.has_class(predictions.labels, c) for c in range(classes)])
    cells = (2 * np.arange(classes) + is_positive) * bins + bin_numbers
    return np.bincount(cells.ravel(), minlength=classes * 2 * bins).reshape(classes, 2, -1)


def rank_bins(classes: int) -> int:
    """Choose the number of bins in a histogram, so that the table stays small."""
    for most_classes, bins in ((4, 32768), (16, 8192), (128, 1024)):
        if classes <= most_classes:
            return bins
    return 128


def lower_edges(bins: int) -> np.ndarray:
    """Compute the least probability in each bin of `ranks`."""
    log_odds = np.sinh((2 * np.arange(bins) / bins - 1) * np.arcsinh(_MAX_LOG_ODDS))
    return np.asarray(np.exp(-np.logaddexp(0, -log_odds)))
