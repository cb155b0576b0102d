"""All the scores of one model on one set of images, as evaluation.json and model.json hold them."""

from collections.abc import Sequence

import numpy as np

from fl_sim.metrics import scores
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.noised import informative, is_noised
from fl_sim.metrics.predictions import Evidence, Predictions
from fl_sim.protocol.record import Record


class ClassScores(Record):
    images: int
    sensitivity: Estimate | None
    specificity: Estimate | None
    ppv: Estimate | None
    npv: Estimate | None
    auc: Estimate | None
    called: dict[str, int]
    """Its row of the confusion matrix, without the zeros. A finding has none."""


class Assessment(Record):
    images: int
    from_sums: bool
    multi_label: bool = False
    noised: bool = False
    """If so, its counts are noised numbers of units, and its intervals include the noise."""
    accuracy: Estimate | None
    balanced_accuracy: Estimate | None
    auc: Estimate | None
    calibration_error: float | None
    per_class: dict[str, ClassScores]
    """The classes that the images have, or that were predicted."""


def assess(evidence: Evidence, classes: Sequence[str]) -> Assessment:
    confusion, rates = evidence.table("confusion"), scores.by_class(evidence)
    outcomes, multi_label = evidence.outcomes, evidence.is_multi_label
    per_class = {
        classes[label]: ClassScores(
            images=evidence.counts[label],
            **rates[label],
            auc=informative(scores.auc(evidence, labels=[label])),
            called={} if multi_label else _called(confusion[label], classes),
        )
        for label in np.flatnonzero(outcomes[:, :3].any(axis=1)).tolist()
    }
    return Assessment(
        images=evidence.images,
        multi_label=multi_label,
        noised=is_noised(evidence),
        from_sums=not isinstance(evidence, Predictions),
        accuracy=scores.accuracy(evidence),
        balanced_accuracy=scores.balanced_accuracy(evidence) if evidence.rankable() else None,
        auc=informative(scores.auc(evidence)),
        calibration_error=None if is_noised(evidence) else scores.calibration_error(evidence),
        per_class=per_class,
    )


def _called(row: np.ndarray, classes: Sequence[str]) -> dict[str, int]:
    return {classes[at]: row[at] for at in row.nonzero()[0].tolist()}
