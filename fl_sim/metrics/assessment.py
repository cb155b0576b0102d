"""All the scores of one model on one set of images, as evaluation.json and model.json hold them."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from fl_sim.metrics.accuracy import ACCURACY, BALANCED_ACCURACY
from fl_sim.metrics.auc import AUC
from fl_sim.metrics.calibration import CALIBRATION_ERROR
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.noised import informative, is_noised
from fl_sim.metrics.positive import Positive
from fl_sim.metrics.rates import Rates, rates_by_class
from fl_sim.metrics.segmentation import DICE, FALSE_ALARMS, HD95, IOU, MISSES
from fl_sim.metrics.state import MetricState, Predictions
from fl_sim.protocol.record import Record, stored_as


class MetricScores(Record):
    """The scores of a task that has no richer record of its own."""

    images: int | None
    """The number of images, which sums need not tell."""
    scores: dict[str, Estimate | float | None]
    """By metric: the estimate with its interval, or the value if it has no interval."""


class ClassScores(Record):
    """The scores of one class against the rest."""

    images: int
    sensitivity: Estimate | None
    specificity: Estimate | None
    ppv: Estimate | None
    npv: Estimate | None
    auc: Estimate | None
    called: dict[str, int] = stored_as("called")
    """The class's row of the confusion matrix, without the zeros. Multi-label tasks have none."""


class Assessment(Record):
    """The scores of a classifier, with their 95% intervals."""

    images: int
    from_sums: bool
    """Whether the scores come from summed tables, and not from each image's prediction."""
    multi_label: bool = False
    noised: bool = False
    """Whether the counts are noised numbers of units, so that the intervals include the noise."""
    accuracy: Estimate | None
    balanced_accuracy: Estimate | None
    auc: Estimate | None
    calibration_error: float | None
    per_class: dict[str, ClassScores]
    """The classes that the images have, or that were predicted."""

    @property
    def has_confusion_matrix(self) -> bool:
        return any(scores.called for scores in self.per_class.values())


class StructureScores(Record):
    """The scores of one structure, or their means. Noised tables give few of them."""

    dice: Estimate | None
    iou: Estimate | None
    hd95: Estimate | float | None
    miss_rate: Estimate | None
    false_alarm_rate: Estimate | None
    present: int | None
    """The number of images that have the structure, summed over the structures."""
    missed: int | None
    absent: int | None
    false_alarms: int | None


class MaskScores(StructureScores):
    """The scores of a model that segments, with their 95% intervals."""

    images: int
    noised: bool
    per_class: dict[str, StructureScores]


AnyScores = Assessment | MaskScores | MetricScores


class PositiveScores(Record):
    """The scores of the `positive` classes against the rest."""

    classes: tuple[str, ...]
    images: int
    positives: int
    sensitivity: Estimate | None
    specificity: Estimate | None
    ppv: Estimate | None
    npv: Estimate | None
    auc: Estimate | None
    noised: bool = False
    prevalence: float | None = None
    """The fraction that the setting `prevalence` gives."""
    at_prevalence: Rates = Field(default_factory=dict)
    """The `ppv` and the `npv` there."""


def assess_positive(
    state: MetricState, positive: Positive, prevalence: float | None
) -> PositiveScores:
    """Assess the state that `Positive.state_of` has returned."""
    return PositiveScores(
        classes=positive.names,
        images=state.images,
        positives=state.counts[positive.label],
        **positive.scores(state),
        noised=is_noised(state),
        prevalence=prevalence,
        at_prevalence=positive.at_prevalence(state, prevalence) if prevalence else {},
    )


def assess_classifier(state: MetricState, classes: Sequence[str]) -> Assessment:
    rates = rates_by_class(state)
    is_present_or_predicted = state.outcomes[:, :3].any(axis=1)
    confusion = state.table("confusion")
    per_class = {
        classes[label]: ClassScores(
            images=state.counts[label],
            **rates[label],
            auc=informative(AUC.of_class(label).estimate(state)),
            called=state.classification.predicted_as(confusion[label], classes),
        )
        for label in np.flatnonzero(is_present_or_predicted).tolist()
    }
    return Assessment(
        images=state.images,
        noised=is_noised(state),
        from_sums=not isinstance(state, Predictions),
        accuracy=ACCURACY.estimate(state),
        balanced_accuracy=BALANCED_ACCURACY.estimate(state) if state.classes_with_auc() else None,
        auc=informative(AUC.estimate(state)),
        calibration_error=None if is_noised(state) else CALIBRATION_ERROR.value(state),
        per_class=per_class,
    )


def assess_masks(state: MetricState, classes: Sequence[str]) -> MaskScores:
    per_class = {name: _structure_scores(state, at) for at, name in enumerate(classes[1:])}
    overall = dict(_structure_scores(state, None))
    return MaskScores(**overall, images=state.images, noised=is_noised(state), per_class=per_class)


def _structure_scores(state: MetricState, structure: int | None) -> StructureScores:
    dice, iou, hd95 = (metric.of_structure(structure) for metric in (DICE, IOU, HD95))
    misses, alarms = MISSES.of_structure(structure), FALSE_ALARMS.of_structure(structure)
    missed, present = (None, None) if is_noised(state) else misses.events(state)
    false_alarms, absent = (None, None) if is_noised(state) else alarms.events(state)
    return StructureScores(
        dice=dice.estimate(state),
        iou=iou.estimate(state),
        hd95=hd95.estimate(state) or hd95.value(state),
        miss_rate=misses.estimate(state),
        false_alarm_rate=alarms.estimate(state),
        present=present,
        missed=missed,
        absent=absent,
        false_alarms=false_alarms,
    )
