"""A model's results on some examples, broken down by subgroup and by patient."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from fl_sim.data.subgroups import Subgroups
from fl_sim.metrics import noised
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.positive import Positive
from fl_sim.metrics.state import MetricState, Predictions, pooled
from fl_sim.protocol.job import ExampleKind
from fl_sim.settings.fields import Settings
from fl_sim.utils.errors import InputError

if TYPE_CHECKING:
    from fl_sim.tasks.task import Task

_MIN_PATIENTS_COMPARED = 10


@dataclass(frozen=True)
class ScoreOptions:
    """What the settings ask of a report, beyond the task's usual scores."""

    positive: Positive | None = None
    prevalence: float | None = None
    grade_metrics: tuple[Metric, ...] = ()
    """The further scores that classes have if they are ordered."""
    group_metrics: tuple[Metric, ...] = ()
    """The scores by which subgroups are compared."""
    examples: ExampleKind = "image"

    @classmethod
    def of(cls, task: "Task", settings: Settings, classes: Sequence[str]) -> Self:
        """Read the options, or raise an InputError if they do not suit these classes."""
        is_declared = bool(settings.classes)
        positive = None
        if settings.positive:
            positive = task.positive(settings.positive, classes, is_declared)
        elif settings.prevalence and not task.gives_probabilities:
            raise InputError(f"`prevalence` is for classification, and the task is {task.name}.")
        elif settings.prevalence:
            raise InputError("`prevalence` needs `positive`, the classes that count as disease.")
        group_metrics = positive.metrics if positive else task.subgroup_metrics(classes)
        grade_metrics = task.grade_metrics(classes, is_declared)
        return cls(positive, settings.prevalence, grade_metrics, group_metrics)


class GroupRow(NamedTuple):
    """A subgroup's size and scores, as a table shows them."""

    images: int
    patients: int
    estimates: dict[str, Estimate]
    """The scores by metric, without those that are undefined."""
    compared: frozenset[str]
    """The metrics that rest on enough patients to be compared with another subgroup's."""


@dataclass(frozen=True)
class Group:
    """The metric states of some examples."""

    patients: int
    overall: MetricState | None
    positive: MetricState | None = None

    @classmethod
    def of(cls, predictions: Predictions, options: ScoreOptions) -> Self:
        positive = options.positive.merged(predictions) if options.positive else None
        return cls(len(np.unique(predictions.patients)), predictions, positive)

    @classmethod
    def summed(cls, parts: Sequence[Self]) -> Self:
        """Add up several sites' groups. A state that one of them lacks is lacking in the sum."""
        return cls(
            sum(part.patients for part in parts),
            _total([part.overall for part in parts]),
            _total([part.positive for part in parts]),
        )

    def compared_state(self, options: ScoreOptions) -> MetricState | None:
        """Return the state that the `group_metrics` read."""
        return self.positive if options.positive else self.overall

    def row(self, options: ScoreOptions) -> GroupRow:
        state = self.compared_state(options)
        estimates, compared = {}, set()
        for metric in options.group_metrics:
            estimate = metric.estimate(state) if state else None
            if state and estimate:
                estimates[metric.name] = estimate
                if metric.informative_patients([state]) >= _MIN_PATIENTS_COMPARED:
                    compared.add(metric.name)
        images = self.overall.images if self.overall else 0
        return GroupRow(images, self.patients, estimates, frozenset(compared))


@dataclass(frozen=True)
class Breakdown:
    """The results of all the examples, of their patients, and of their subgroups."""

    everyone: Group
    by_patient: Group | None = None
    """Each patient as one example, if any has several."""
    subgroups: dict[str, dict[str, Group]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, predictions: Predictions, options: ScoreOptions, subgroups: Subgroups, by_patient: bool
    ) -> Self:
        groups: dict[str, dict[str, Group]] = {}
        for column, members in subgroups.items():
            groups[column] = {}
            for value, indices in members.items():
                is_member = np.isin(predictions.indices, indices)
                if is_member.any():
                    groups[column][value] = Group.of(predictions.subset(is_member), options)
        patients = None
        if by_patient and predictions.patient_size > 1:
            patients = _by_patient(predictions, options)
        return cls(Group.of(predictions, options), patients, groups)


def _by_patient(predictions: Predictions, options: ScoreOptions) -> Group | None:
    overall = predictions.task.by_patient(predictions)
    positive = options.positive.by_patient(predictions) if options.positive else None
    if not (overall or positive):
        return None
    return Group(len(np.unique(predictions.patients)), overall, positive)


def _total(states: Sequence[MetricState | None]) -> MetricState | None:
    known = [state for state in states if state]
    if len(known) < len(states):
        return None
    return noised.total(known) if noised.is_noised(*known) else pooled(known)
