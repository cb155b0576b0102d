"""All the scores of one model on one set of images, as evaluation.json and model.json hold them."""

from collections.abc import Sequence

import numpy as np

from fl_sim.clinical import scores
from fl_sim.clinical.evidence import Evidence, Predictions
from fl_sim.clinical.intervals import Estimate
from fl_sim.protocol.plan import Record


class ClassScores(Record):
    images: int
    sensitivity: Estimate | None
    specificity: Estimate | None
    ppv: Estimate | None
    npv: Estimate | None
    auc: Estimate | None
    called: dict[str, int]
    """Its row of the confusion matrix, without the zeros."""


class Assessment(Record):
    images: int
    from_sums: bool
    accuracy: Estimate | None
    balanced_accuracy: Estimate | None
    auc: Estimate | None
    calibration_error: float
    per_class: dict[str, ClassScores]
    """The classes that the images have, or that were predicted."""


def assess(evidence: Evidence, classes: Sequence[str]) -> Assessment:
    confusion, moments = evidence.table("confusion"), evidence.table("moments")
    outcomes, present = scores.outcomes(confusion), confusion.any(axis=0) | confusion.any(axis=1)
    per_class = {
        classes[label]: ClassScores(
            images=confusion[label].sum(),
            **scores.rates(outcomes[label], moments[label]),
            auc=scores.auc(evidence, labels=[label]),
            called={classes[at]: confusion[label, at] for at in confusion[label].nonzero()[0]},
        )
        for label in np.flatnonzero(present).tolist()
    }
    return Assessment(
        images=confusion.sum(),
        from_sums=not isinstance(evidence, Predictions),
        accuracy=scores.accuracy(evidence),
        balanced_accuracy=scores.balanced_accuracy(evidence) if evidence.rankable() else None,
        auc=scores.auc(evidence),
        calibration_error=scores.calibration_error(evidence),
        per_class=per_class,
    )
