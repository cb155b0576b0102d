"""All the scores of one model on one set of images, as evaluation.json and model.json hold them."""

from collections.abc import Sequence

import numpy as np

from fl_sim.metrics import scores
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.noised import informative, is_noised
from fl_sim.metrics.predictions import MetricState, Predictions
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


def assess(metric_state: MetricState, classes: Sequence[str]) -> Assessment:
    confusion, rates = metric_state.table("confusion"), scores.by_class(metric_state)
    outcomes, multi_label = metric_state.outcomes, metric_state.is_multi_label
    per_class = {
        classes[label]: ClassScores(
            images=metric_state.counts[label],
            **rates[label],
            auc=informative(scores.auc(metric_state, labels=[label])),
            called={} if multi_label else _called(confusion[label], classes),
        )
        for label in np.flatnonzero(outcomes[:, :3].any(axis=1)).tolist()
    }
    return Assessment(
        images=metric_state.images,
        multi_label=multi_label,
        noised=is_noised(metric_state),
        from_sums=not isinstance(metric_state, Predictions),
        accuracy=scores.accuracy(metric_state),
        balanced_accuracy=scores.balanced_accuracy(metric_state)
        if metric_state.rankable()
        else None,
        auc=informative(scores.auc(metric_state)),
        calibration_error=None
        if is_noised(metric_state)
        else scores.calibration_error(metric_state),
        per_class=per_class,
    )


def _called(row: np.ndarray, classes: Sequence[str]) -> dict[str, int]:
    return {classes[at]: row[at] for at in row.nonzero()[0].tolist()}
