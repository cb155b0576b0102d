"""What a site sends of its results for the `positive` classes, by patient and by subgroup."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fl_sim.data.cache import ImageCache
from fl_sim.data.checks.names import is_patients_id
from fl_sim.data.sources.columns import fields_of, is_file_field
from fl_sim.data.subgroups import MissingColumnError, Subgroups, read_subgroups
from fl_sim.metrics.breakdown import Breakdown, Group, ScoreOptions
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.state import MetricState, Predictions
from fl_sim.protocol.evaluation import MAX_SUBGROUPS_SENT, Details, GroupScores, GroupSums, Packed
from fl_sim.protocol.sums import pack_counts
from fl_sim.settings.fields import Settings
from fl_sim.settings.subgroups import SubgroupColumn
from fl_sim.site.policy import Policy, RefusalError
from fl_sim.site.small_counts import disclosable
from fl_sim.tasks.registry import task_for
from fl_sim.utils.names import name_key


def _refusal(column: str, reason: str) -> RefusalError:
    return RefusalError(f"allows no scores by '{column}': {reason}.")


def site_subgroups(images: ImageCache, settings: Settings, policy: Policy) -> Subgroups:
    """Read the subgroups that the server asks for, and refuse any that could name a patient."""
    if policy.epsilon or not policy.allows("evaluate"):
        return {}
    named = [settings.columns.get(role, role) for role in ("path", "group")]
    identifying = {name_key(name) for one in named for name in fields_of(one) or [one]}
    for column in map(SubgroupColumn.parse, settings.subgroups):
        name = column.name
        if name_key(name) in identifying or is_patients_id(name) or is_file_field(name, "group"):
            raise _refusal(name, "that could name its patients or its files")
    try:
        subgroups = read_subgroups(images, settings, task_for(settings))
    except MissingColumnError as error:
        raise _refusal(error.column, "its data has no such column") from error
    for name, groups in subgroups.items():
        if len(groups) > MAX_SUBGROUPS_SENT:
            raise _refusal(
                name, f"it has over {MAX_SUBGROUPS_SENT} values. For numbers, give cut points"
            )
    return subgroups


@dataclass(frozen=True)
class DetailsWriter:
    """Turns one split's predictions into what the site's policy lets leave."""

    predictions: Predictions
    options: ScoreOptions
    policy: Policy

    def write(self, subgroups: Subgroups, names_patients: bool) -> Details:
        positive = self.options.positive
        labels = positive.labels if positive else ()
        may_break_down = self.policy.allows("evaluate")
        if self.policy.min_count > 1:
            return self._scores(subgroups, labels) if may_break_down else Details()
        by_patient = names_patients and may_break_down
        breakdown = Breakdown.of(self.predictions, self.options, subgroups, by_patient)
        # A value that one patient alone has could be their name.
        named = {
            column: {value: _sums(group) for value, group in groups.items() if group.patients > 1}
            for column, groups in breakdown.subgroups.items()
        }
        return Details(
            labels=labels,
            everyone=_sums(breakdown.everyone, with_overall=False)
            if may_break_down or labels
            else None,
            by_patient=_sums(breakdown.by_patient) if breakdown.by_patient else None,
            subgroups=named,
            withheld=tuple(one for one in named if len(named[one]) < len(breakdown.subgroups[one])),
        )

    def _scores(self, subgroups: Subgroups, labels: tuple[int, ...]) -> Details:
        everyone = self._disclosed({"": np.arange(self.predictions.images)})
        by_column, withheld = {}, []
        for column, members in subgroups.items():
            is_member = {v: np.isin(self.predictions.indices, one) for v, one in members.items()}
            rows = {value: np.flatnonzero(mask) for value, mask in is_member.items() if mask.any()}
            by_column[column] = self._disclosed(rows)
            if len(by_column[column]) < len(rows):
                withheld.append(column)
        return Details(
            labels=labels,
            scores=everyone.get(""),
            subgroup_scores=by_column,
            withheld=tuple(withheld),
        )

    def _disclosed(self, parts: dict[str, np.ndarray]) -> dict[str, GroupScores]:
        """Score the parts that are large enough, by the metrics that show no small count."""
        large = disclosable(parts, partial(self._is_safe, None))
        safe = {
            metric.name: disclosable(parts, partial(self._is_safe, metric))
            for metric in self.options.group_metrics
        }
        scores = {}
        for value in filter(large.__contains__, parts):
            row = Group.of(self.predictions.subset(parts[value]), self.options).row(self.options)
            estimates = {name: one for name, one in row.estimates.items() if value in safe[name]}
            scores[value] = GroupScores(
                images=row.images,
                patients=row.patients,
                estimates={**estimates},
                compared=tuple(sorted(row.compared & estimates.keys())),
            )
        return scores

    def _is_safe(self, metric: Metric | None, rows: np.ndarray) -> bool:
        group = Group.of(self.predictions.subset(rows), self.options)
        state = group.compared_state(self.options)
        counts = metric.revealed_counts(state) if metric and state else []
        return self.policy.allows_counts([group.patients, *counts])


def _sums(group: Group, with_overall: bool = True) -> GroupSums:
    has_own_positive = group.positive is not group.overall
    return GroupSums(
        patients=group.patients,
        overall=_packed(group.overall) if with_overall else {},
        positive=_packed(group.positive) if has_own_positive else {},
    )


def _packed(state: MetricState | None) -> Packed:
    return pack_counts(state.task.tables(state)) if isinstance(state, Predictions) else {}
