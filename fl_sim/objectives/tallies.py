"""Results as tables of counts. They add up over clients, and list no image.

Labels are each image's class or, if they have two dimensions, a 0 or 1 for each of its findings.
"""

import numpy as np

from fl_sim.protocol.sums import Counts

RELIABILITY_BINS = 10
CONFIDENCE_UNITS = 10**9
OUTCOMES = ("tp", "fn", "fp", "tn")
_MOST_LOG_ODDS = 5000


def shapes(classes: int, multi_label: bool) -> dict[str, tuple[int, ...]]:
    return {
        "confusion": (classes, 2, 2) if multi_label else (classes, classes),
        "ranks": (classes, 2, _bins(classes)),
        "moments": (classes + 1, len(OUTCOMES), len(OUTCOMES)),
        "reliability": (3, RELIABILITY_BINS),
    }


def tally(logits: np.ndarray, labels: np.ndarray, patients: np.ndarray) -> Counts:
    multi_label, classes = labels.ndim == 2, logits.shape[1]
    logs, predicted = log_probabilities(logits, multi_label), predictions(logits, multi_label)
    return {
        "confusion": confusion(predicted, labels, classes),
        "ranks": _ranks(logs, labels),
        "moments": moments(predicted, labels, patients, classes),
        "reliability": reliability(logs, labels),
    }


def log_probabilities(logits: np.ndarray, multi_label: bool = False) -> np.ndarray:
    if multi_label:
        return np.asarray(-np.logaddexp(0, -logits.astype(np.float64)))
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    logs: np.ndarray = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return logs


def predictions(logits: np.ndarray, multi_label: bool) -> np.ndarray:
    """A finding is called from a probability of a half up."""
    return np.asarray(logits >= 0 if multi_label else logits.argmax(axis=1))


def has(labels: np.ndarray, label: int) -> np.ndarray:
    return np.asarray(labels[:, label] > 0 if labels.ndim == 2 else labels == label)


def confusion(predicted: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """[true][predicted], and of findings, one such table for each."""
    if labels.ndim == 2:
        cells = 4 * np.arange(classes) + 2 * (labels > 0) + predicted
        return np.bincount(cells.ravel(), minlength=4 * classes).reshape(classes, 2, 2)
    return np.bincount(labels * classes + predicted, minlength=classes**2).reshape(classes, -1)


def outcomes(confusion: np.ndarray) -> np.ndarray:
    """Shaped (classes, OUTCOMES)."""
    if confusion.ndim == 3:
        return confusion.reshape(-1, 4)[:, ::-1]
    hits, actual, called = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    rest = confusion.sum() - actual - called + hits
    return np.column_stack([hits, actual - hits, called - hits, rest])


def never_predicted(confusion: np.ndarray) -> np.ndarray:
    """A mask of the classes that some images have, and that none was called."""
    tp, fn, fp, _ = outcomes(confusion).T
    return np.asarray((fn > 0) & (tp + fp == 0))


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
        counts = np.bincount((len(OUTCOMES) * owner + outcome.T).ravel(), minlength=cells)
        by_patient = counts.reshape(-1, len(OUTCOMES))
        product: np.ndarray = by_patient.T @ by_patient
        return product

    by_class = [products(2 * ~has(labels, c) + ~has(predicted, c)) for c in range(classes)]
    return np.stack([*by_class, products(predicted != labels)])


def reliability(logs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """By tenth of confidence: the answers, those that were borne out, and their summed confidence.

    It is each finding's probability, the second's of two classes, or else the predicted one's.
    """
    if labels.ndim == 2:
        confidence, held = np.exp(logs).ravel(), labels.ravel()
    else:
        claimed = np.ones_like(labels) if logs.shape[1] == 2 else logs.argmax(axis=1)
        confidence, held = np.exp(logs[np.arange(len(labels)), claimed]), claimed == labels
    tenth = np.searchsorted(np.linspace(0, 1, RELIABILITY_BINS + 1)[1:-1], confidence)
    table = np.zeros((RELIABILITY_BINS, 3), np.int64)
    rows = [np.ones(len(held)), held, np.rint(confidence * CONFIDENCE_UNITS)]
    np.add.at(table, tenth, np.column_stack(rows).astype(np.int64))
    return table.T


def _ranks(logs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each class, a histogram of its odds in the other classes' images, and in its own."""
    classes, bins = logs.shape[1], _bins(logs.shape[1])
    odds = logs - np.log(-np.expm1(np.minimum(logs, -1e-300)))
    # Fine where a model is unsure, and still apart where it is very sure.
    place = (np.arcsinh(odds) / np.arcsinh(_MOST_LOG_ODDS) + 1) / 2
    own = labels > 0 if labels.ndim == 2 else labels[:, None] == np.arange(classes)
    cells = (2 * np.arange(classes) + own) * bins + (place * bins).astype(np.int64).clip(
        0, bins - 1
    )
    return np.bincount(cells.ravel(), minlength=classes * 2 * bins).reshape(classes, 2, -1)


def mean_area(ranks: np.ndarray) -> float | None:
    """The AUC in percent, over the classes that have both images of their own and others."""
    areas = [
        (own @ (others.cumsum() - others / 2)) / (own.sum() * others.sum())
        for others, own in ranks
        if own.any() and others.any()
    ]
    return 100 * float(np.mean(areas)) if areas else None


def lower_edges(bins: int) -> np.ndarray:
    """The least probability in each bin of `ranks`."""
    odds = np.sinh((2 * np.arange(bins) / bins - 1) * np.arcsinh(_MOST_LOG_ODDS))
    edges: np.ndarray = np.exp(-np.logaddexp(0, -odds))
    return edges


def _bins(classes: int) -> int:
    return 32768 if classes <= 4 else 8192 if classes <= 16 else 1024 if classes <= 128 else 128
