import numpy as np

from fl_sim.metrics.state import Predictions, SummedState
from fl_sim.tasks.single_label import SingleLabel


def predictions(logits, labels, patients=None):
    indices = np.arange(len(labels))
    return Predictions(
        SingleLabel(), logits, labels, indices, indices if patients is None else patients
    )


def as_sums(one):
    return SummedState(one.task, one.task.tables(one))


def random_case(seed, classes, images=80):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(images) % classes)
    return predictions(
        rng.normal(size=(images, classes)).round(1) + np.eye(classes)[labels], labels
    )


def cohort(rng, patients, most_images, strengths=(1.5,), prevalence=0.35, first=0):
    """Each image's score has variance 1, of which 0.6 is its patient's. The models share half."""
    owner = np.repeat(np.arange(patients), rng.integers(1, most_images + 1, patients))
    labels = (rng.random(patients) < prevalence).astype(int)[owner]

    def noise():
        return 0.6**0.5 * rng.normal(size=patients)[owner] + 0.4**0.5 * rng.normal(size=len(owner))

    common = noise()
    margins = [one * (labels - 0.5) + (common + noise()) / 2**0.5 for one in strengths]
    return [predictions(np.column_stack([0 * m, m]), labels, first + owner) for m in margins]


def covers(estimate, truth):
    return estimate.low <= 100 * truth <= estimate.high
