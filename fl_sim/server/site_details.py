"""Reading real sites' results for the `positive` classes, by patient and by subgroup."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from fl_sim.data.subgroups import in_order
from fl_sim.metrics.breakdown import Breakdown, Group, GroupRow, ScoreOptions
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.noised import NoisedState
from fl_sim.metrics.results import SiteDetails
from fl_sim.metrics.state import MetricState, SummedState
from fl_sim.protocol.evaluation import Details, Evaluation, GroupScores, GroupSums, Packed
from fl_sim.protocol.job import Job
from fl_sim.protocol.sums import unpack_counts
from fl_sim.settings.subgroups import SubgroupColumn
from fl_sim.tasks.registry import score_options, task_for
from fl_sim.tasks.task import Task
from fl_sim.utils.errors import listing
from fl_sim.utils.names import unify


@dataclass(frozen=True)
class DetailsReader:
    """Adds up the sites' details. Any that are malformed raise a ValueError."""

    job: Job
    evaluations: Mapping[str, Evaluation]
    states: Mapping[str, MetricState]
    """The exact or noised test sums of the sites that sent any."""

    def read(self) -> SiteDetails:
        groups = {site: self._everyone(site, "test", state) for site, state in self.states.items()}
        validation = {
            site: self._everyone(site, "val", None)
            for site, evaluation in self.evaluations.items()
            if "val" in evaluation.details
        }
        return SiteDetails(
            groups=groups,
            total=self._total(groups) if groups else None,
            validation={site: group for site, group in validation.items() if group.positive},
            rows={site: _row(one.scores) for site, one in self._current.items() if one.scores},
            subgroup_rows={
                f"{column} at {site}": {value: _row(scores) for value, scores in rows.items()}
                for site, details in self._current.items()
                for column, rows in details.subgroup_scores.items()
                if column in self._columns
            },
            warnings=tuple(self._warnings(groups)),
        )

    @cached_property
    def _options(self) -> ScoreOptions:
        return score_options(self.job)

    @cached_property
    def _columns(self) -> list[str]:
        return [SubgroupColumn.parse(item).name for item in self.job.settings.subgroups]

    def _details(self, site: str, split: str = "test") -> Details:
        return self.evaluations[site].details.get(split, Details())

    def _is_current(self, details: Details) -> bool:
        """Say whether the details are for the `positive` classes that are now asked for."""
        positive = self._options.positive
        return details.labels == (positive.labels if positive else ())

    @cached_property
    def _current(self) -> dict[str, Details]:
        by_site = {site: self._details(site) for site in self.evaluations}
        return {site: details for site, details in by_site.items() if self._is_current(details)}

    def _total(self, groups: dict[str, Group]) -> Breakdown:
        everyone = Group.summed(list(groups.values()))
        with_positive = [group for group in groups.values() if group.positive]
        if with_positive:
            positive = Group.summed(with_positive).positive
            everyone = Group(everyone.patients, everyone.overall, positive)
        subgroups = {column: self._subgroups(column) for column in self._columns}
        known = {column: groups for column, groups in subgroups.items() if groups}
        return Breakdown(everyone, self._by_patient(groups), known)

    def _everyone(self, site: str, split: str, overall: MetricState | None) -> Group:
        details, positive = self._details(site, split), self._options.positive
        if details.everyone:
            return self._group(details.everyone, details, overall)
        state = positive.state_of(overall) if positive and overall else None
        sent = self.evaluations[site].noised.get("positive")
        if positive and positive.merged_task and sent:
            state = NoisedState.received(sent, positive.merged_task.noised_layout(2))
        return Group(round(overall.images / overall.patient_size) if overall else 0, overall, state)

    def _by_patient(self, groups: dict[str, Group]) -> Group | None:
        """Add up the patients' results. Where each has one image, they are the images' results."""
        parts, is_sent = [], False
        for site, group in groups.items():
            details = self._details(site)
            if details.by_patient and self._is_current(details):
                parts.append(self._group(details.by_patient, details))
                is_sent = True
            elif isinstance(group.overall, SummedState) and group.overall.patient_size == 1:
                parts.append(group)
            else:
                return None
        return Group.summed(parts) if is_sent else None

    def _subgroups(self, column: str) -> dict[str, Group]:
        sent = [
            (value, self._group(sums, self._details(site)))
            for site in self.states
            for value, sums in self._details(site).subgroups.get(column, {}).items()
        ]
        parts: dict[str, list[Group]] = {}
        for value, (_, group) in zip(unify([value for value, _ in sent]), sent, strict=True):
            parts.setdefault(value, []).append(group)
        values = in_order(column, set(parts), self.job.settings)
        return {value: Group.summed(parts[value]) for value in values}

    def _group(
        self, sums: GroupSums, details: Details, overall: MetricState | None = None
    ) -> Group:
        task, outputs = task_for(self.job.settings), len(self.job.classes)
        overall = overall or unpacked_state(sums.overall, task, outputs)
        positive = self._options.positive
        if not positive:
            return Group(sums.patients, overall)
        if not (sums.positive and self._is_current(details)):
            return Group(sums.patients, overall, positive.state_of(overall) if overall else None)
        if positive.merged_task:
            task, outputs = positive.merged_task, 2
        return Group(sums.patients, overall, unpacked_state(sums.positive, task, outputs))

    def _warnings(self, groups: dict[str, Group]) -> Iterator[str]:
        remedy = "`fl-sim evaluate --federation` can ask again."
        positive = self._options.positive
        lacking = [site for site, group in groups.items() if not group.positive]
        if positive and lacking:
            yield (
                f"the scores for {positive.words} leave out {listing(lacking)}, which sent no "
                f"counts for those classes together. {remedy}"
            )
        for column in self._columns:
            details = {site: self._details(site) for site in self.evaluations}
            partial = [site for site, one in details.items() if column in one.withheld]
            absent = [
                site
                for site, one in details.items()
                if column not in {*one.subgroups, *one.subgroup_scores, *one.withheld}
            ]
            if partial:
                yield (
                    f"the subgroups by {column} are incomplete, since {listing(partial)} withheld "
                    "those with too few patients."
                )
            if absent:
                yield (
                    f"the subgroups by {column} leave out {listing(absent)}. A site sends them "
                    "only if asked before the last round, and if any policy of its has `evaluate = "
                    "true` and no `epsilon`."
                )


def unpacked_state(packed: Packed, task: Task, outputs: int) -> SummedState | None:
    """Decode a whole set of tables, or return None for none."""
    if not packed:
        return None
    shapes = task.table_shapes(outputs)
    if packed.keys() != shapes.keys():
        raise ValueError("it sent the wrong set of sums")
    return SummedState(task, unpack_counts(packed, shapes))


def _row(scores: GroupScores) -> GroupRow:
    estimates = {name: Estimate(*numbers) for name, numbers in scores.estimates.items()}
    return GroupRow(scores.images, scores.patients, estimates, frozenset(scores.compared))
