"""One image's answer, as it is written down."""

from collections.abc import Sequence

import numpy as np

NO_FINDING = "No Finding"


def named(label: np.ndarray, classes: Sequence[str]) -> str:
    """A class, or findings as a manifest may join them."""
    if np.ndim(label):
        return "|".join(classes[at] for at in np.flatnonzero(label).tolist()) or NO_FINDING
    return classes[int(label)]


def confidences(probabilities: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """For each image, that of its class, or of the least sure of its yeses and noes."""
    if predicted.ndim == 2:
        return np.asarray(np.where(predicted, probabilities, 1 - probabilities).min(axis=1))
    return np.asarray(probabilities[np.arange(len(predicted)), predicted])
