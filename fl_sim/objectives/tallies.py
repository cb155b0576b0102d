"""Single-label results as tables of counts. They add up over clients, and list no image."""

import numpy as np

from fl_sim.protocol.sums import Counts

RELIABILITY_BINS = 10
CONFIDENCE_UNITS = 10**9
OUTCOMES = ("tp", "fn", "fp", "tn")
_MOST_LOG_ODDS = 5000


def shapes(classes: int) -> dict[str, tuple[int, ...]]:
    return {
        "confusion": (classes, classes),
        "ranks": (classes, 2, _bins(classes)),
        "moments": (classes + 1, len(OUTCOMES), len(OUTCOMES)),
        "reliability": (3, RELIABILITY_BINS),
    }


def tally(logits: np.ndarray, labels: np.ndarray, patients: np.ndarray) -> Counts:
    logs, predicted, classes = log_probabilities(logits), logits.argmax(axis=1), logits.shape[1]
    return {
        "confusion": confusion(predicted, labels, classes),
        "ranks": _ranks(logs, labels),
        "moments": moments(predicted, labels, patients, classes),
        "reliability": reliability(logs, labels),
    }


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    logs: np.ndarray = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return logs


def confusion(predicted: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(labels * classes + predicted, minlength=classes**2).reshape(classes, -1)


def moments(
    predicted: np.ndarray, labels: np.ndarray, patients: np.ndarray, classes: int
) -> np.ndarray:
    """For each class, the sum over patients of v v', where v counts a patient's OUTCOMES.

    It tells how alike one patient's images fare, which an interval must know. In the last row, the
    first two outcomes are a right and a wrong answer of any class.
    """
    owner = np.unique(patients, return_inverse=True)[1]
    cells = len(OUTCOMES) * (owner.max(initial=0) + 1)

    def products(outcome: np.ndarray) -> np.ndarray:
        counts = np.bincount(len(OUTCOMES) * owner + outcome, minlength=cells)
        by_patient = counts.reshape(-1, len(OUTCOMES))
        product: np.ndarray = by_patient.T @ by_patient
        return product

    by_class = [products(2 * (labels != c) + (predicted != c)) for c in range(classes)]
    return np.stack([*by_class, products(predicted != labels)])


def reliability(logs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """By tenth of confidence: the images, those that bore it out, and their summed confidence.

    Of two classes it is the second's probability, and of more, that of the predicted one.
    """
    claimed = np.ones_like(labels) if logs.shape[1] == 2 else logs.argmax(axis=1)
    confidence = np.exp(logs[np.arange(len(labels)), claimed])
    tenth = np.searchsorted(np.linspace(0, 1, RELIABILITY_BINS + 1)[1:-1], confidence)
    table = np.zeros((RELIABILITY_BINS, 3), np.int64)
    rows = [np.ones_like(labels), claimed == labels, np.rint(confidence * CONFIDENCE_UNITS)]
    np.add.at(table, tenth, np.column_stack(rows).astype(np.int64))
    return table.T


def _ranks(logs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each class, a histogram of its odds in the other classes' images, and in its own."""
    classes, bins = logs.shape[1], _bins(logs.shape[1])
    odds = logs - np.log(-np.expm1(np.minimum(logs, -1e-300)))
    # Fine where a model is unsure, and still apart where it is very sure.
    place = (np.arcsinh(odds) / np.arcsinh(_MOST_LOG_ODDS) + 1) / 2
    row = 2 * np.arange(classes) + (labels[:, None] == np.arange(classes))
    cells = row * bins + (place * bins).astype(np.int64).clip(0, bins - 1)
    return np.bincount(cells.ravel(), minlength=classes * 2 * bins).reshape(classes, 2, -1)


def lower_edges(bins: int) -> np.ndarray:
    """The least probability in each bin of `ranks`."""
    odds = np.sinh((2 * np.arange(bins) / bins - 1) * np.arcsinh(_MOST_LOG_ODDS))
    edges: np.ndarray = np.exp(-np.logaddexp(0, -odds))
    return edges


def _bins(classes: int) -> int:
    return 32768 if classes <= 4 else 8192 if classes <= 16 else 1024 if classes <= 128 else 128
