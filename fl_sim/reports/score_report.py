"""The part of a report that gives a task's scores, and the same numbers as evaluation.json."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fl_sim.io.files import write_text
from fl_sim.metrics.assessment import MetricScores, PositiveScores, assess_positive
from fl_sim.metrics.breakdown import Group
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.rates import Rates
from fl_sim.metrics.results import EvaluationResults
from fl_sim.metrics.state import MetricState
from fl_sim.reports import subgroup_report
from fl_sim.reports.page import Part
from fl_sim.reports.table_formats import Table
from fl_sim.utils.errors import plural

NUMBERS = "evaluation.json"
MAX_CLIENTS = 256


@dataclass(frozen=True)
class ScoreReport:
    """Tables of each metric. A task with more to show returns a subclass from `Task.report`."""

    results: EvaluationResults
    overall_label: str = "All the clients"
    """The label of the row that has all the test images."""

    def _assess(self, state: MetricState) -> Any:
        return state.task.assess(state, self.results.classes)

    @cached_property
    def overall(self) -> Any:
        return self._assess(self.results.overall)

    @cached_property
    def clients(self) -> dict[str, Any]:
        if len(self.results.clients) > MAX_CLIENTS:
            return {}
        return {name: self._assess(state) for name, state in self.results.clients.items()}

    @cached_property
    def unseen(self) -> dict[str, Any]:
        """The scores on the domain that was left out, if one was, under their row's label."""
        target = self.results.target
        return {"The unseen domain": self._assess(target)} if target else {}

    def numbers(self) -> dict[str, Any]:
        """Make the contents of evaluation.json."""
        results = self.results
        breakdown = results.breakdown
        everyone = self._group_numbers(breakdown.everyone)
        subgroups = {
            column: {value: self._group_numbers(group) for value, group in groups.items()}
            for column, groups in breakdown.subgroups.items()
        }
        by_patient = breakdown.by_patient
        return {
            "overall": self.overall.model_dump() | self.grade_scores(results.overall),
            "clients": {name: scores.model_dump() for name, scores in self.clients.items()},
            "target": next((scores.model_dump() for scores in self.unseen.values()), None),
            "positive": everyone["positive"],
            "by_patient": self._group_numbers(by_patient) if by_patient else None,
            **subgroup_report.numbers(subgroups, results.sites.subgroup_rows, results.gaps),
        }

    def _group_numbers(self, group: Group) -> dict[str, Any]:
        numbers: dict[str, Any] = {"patients": group.patients}
        if group.overall:
            is_known = group.overall is self.results.overall
            scores = self.overall if is_known else self._assess(group.overall)
            numbers |= scores.model_dump() | self.grade_scores(group.overall)
        positive = self.positive_scores(group.positive)
        return numbers | {"positive": positive.model_dump() if positive else None}

    def grade_scores(self, state: MetricState) -> Rates:
        metrics = self.results.options.grade_metrics
        return {metric.name: metric.estimate(state) for metric in metrics}

    def positive_scores(self, state: MetricState | None) -> PositiveScores | None:
        options = self.results.options
        if not (state and options.positive):
            return None
        return assess_positive(state, options.positive, options.prevalence)

    def counted(self, count: int) -> str:
        """Give a number of examples with their noun, as in "12 volumes"."""
        return f"{count:,} {plural(self.results.options.examples, count)}"

    def write_numbers(self, folder: Path) -> None:
        write_text(folder / NUMBERS, json.dumps(self.numbers(), allow_nan=False) + "\n")

    def summary(self) -> list[str]:
        """Write the sentences that the report opens with, if it has any."""
        return []

    def lead_parts(self) -> list[Part]:
        """Make the parts that come before all others."""
        return []

    def parts(self) -> list[Part]:
        metrics = self.results.overall.task.reported_metrics
        overall = {self.overall_label: self.overall, **self.unseen}
        parts: list[Part] = [metric_table("Scores on the test images", metrics, overall)]
        parts += self.subgroup_parts()
        if len(self.clients) > 1:
            parts.append(metric_table("Each client's scores", metrics, self.clients))
        return parts

    def subgroup_parts(self) -> list[Part]:
        results = self.results
        options = results.options
        by_subgroup = subgroup_report.parts(
            results.subgroup_rows, options.group_metrics, results.gaps
        )
        return [subgroup_report.sites_table(results.sites, options), *by_subgroup]


def metric_table(title: str, metrics: Sequence[Metric], rows: Mapping[str, MetricScores]) -> Table:
    cells = [
        [
            name,
            str(row.images or ""),
            *(_cell(metric, row.scores[metric.name]) for metric in metrics),
        ]
        for name, row in rows.items()
    ]
    header = ["Images of", "Number", *(metric.title for metric in metrics)]
    return Table(title, header, cells, ["The intervals are at 95%, and count patients."])


def _cell(metric: Metric, score: Estimate | float | None) -> str:
    if not isinstance(score, Estimate):
        return metric.text(score)
    return f"{metric.text(score.value)} ({metric.number(score.low)} to {metric.number(score.high)})"
