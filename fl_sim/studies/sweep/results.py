"""A sweep folder's runs, gathered into the rows of its table."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fl_sim.io.files import read_record
from fl_sim.metrics.state import EvaluationResults
from fl_sim.protocol.plan import Plan
from fl_sim.protocol.record import Record
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.results.evaluation import results_of
from fl_sim.runs.results.summary import sound_summary
from fl_sim.server.state import State
from fl_sim.settings.layers import format_value
from fl_sim.studies.sweep.grid import Cell
from fl_sim.utils.terminal import coverage

SWEEP_FILE = "sweep.json"
SWEEP_FORMAT = 1


class SweepRecord(Record):
    format: int = SWEEP_FORMAT
    name: str
    baseline: str
    cells: list[Cell]


@dataclass
class Run:
    cell: Cell
    folder: RunFolder

    @cached_property
    def summary(self) -> dict[str, Any]:
        return sound_summary(self.folder) if self.folder.plan_file.exists() else {}

    @cached_property
    def plan(self) -> Plan:
        return self.folder.read_plan()

    @cached_property
    def state(self) -> State:
        """The reported round's, without its tensors."""
        reported = self.folder.reported_state(self.folder.read_state())
        return State(reported.plan, {}, reported.checkpoint)

    @cached_property
    def results(self) -> EvaluationResults | None:
        kept = self.status == "completed" and self.folder.checkpoint_file.exists()
        return results_of(self.folder, self.state) if kept else None

    @property
    def status(self) -> str:
        return str(self.summary.get("status", "not run"))

    @cached_property
    def accuracies(self) -> dict[str, float]:
        return self.by_client("accuracy")

    @property
    def val_score(self) -> Any:
        """The one that `select-by` names."""
        if self.status != "completed":
            return None
        by_default = self.plan.settings.select_by == "accuracy"
        return self.summary["val_accuracy" if by_default else "val_score"]

    def by_client(self, score: str) -> dict[str, float]:
        clients = self.summary["clients"].items()
        return {name: one[score] for name, one in clients if one[score] is not None}

    @property
    def lost(self) -> int:
        """The clients that have images to be scored on, and no score."""
        return sum(
            (one["n_test"] and one["accuracy"] is None)
            or (one["n_val"] and one["val_accuracy"] is None)
            for one in self.summary["clients"].values()
        )

    def has_split_of(self, other: "Run") -> bool:
        """Clients of one name hold the same images only if the settings dealt them alike."""
        own, others = (
            {name: run.plan.fingerprints[f"images of {name}"] for name in run.plan.split_sizes}
            for run in (self, other)
        )
        return own == others


def coverage_of(runs: list[Run]) -> str:
    """Of the run that has scores for the smallest share of its clients."""
    counts = [(len(run.accuracies), len(run.summary["clients"])) for run in runs]
    scored, clients = min(counts, key=lambda pair: pair[0] / pair[1], default=(0, 0))
    return coverage(scored, clients) + " in a seed" * (scored < clients and len(set(counts)) > 1)


@dataclass
class Row:
    method: str
    varied: dict[str, Any]
    candidates: dict[str, list[Run]]
    """The runs of each searched point, one for each seed."""

    @property
    def label(self) -> str:
        return ", ".join(
            [
                self.method,
                *(f"{short(key)}={format_value(value)}" for key, value in self.varied.items()),
            ]
        )

    @cached_property
    def validation(self) -> dict[str, float]:
        """The mean validation score of each point at which every seed finished."""
        return {
            point: float(np.mean([run.val_score for run in runs]))
            for point, runs in self.candidates.items()
            if all(run.val_score is not None for run in runs)
        }

    @cached_property
    def chosen(self) -> str:
        """Losing a client can raise a mean, so the best of the points that lost the fewest."""
        lost = {point: sum(run.lost for run in self.candidates[point]) for point in self.validation}
        fewest = {p: self.candidates[p] for p in lost if lost[p] == min(lost.values())}
        if not fewest:
            return next(iter(self.candidates))
        plan = next(iter(fewest.values()))[0].plan
        by_client = plan.settings.select_by == "accuracy" and not plan.server.n_val
        scores = _on_common(fewest) if by_client and any(map(lost.get, fewest)) else self.validation
        return (min if plan.settings.select_by == "loss" else max)(fewest, key=scores.__getitem__)

    @cached_property
    def runs(self) -> dict[int, Run]:
        """By seed, the chosen point's completed runs."""
        return {
            run.cell.seed: run for run in self.candidates[self.chosen] if run.status == "completed"
        }

    @property
    def status(self) -> str:
        statuses = [run.status for runs in self.candidates.values() for run in runs]
        if failed := statuses.count("failed"):
            return f"failed ({failed} of {len(statuses)} cells)"
        missing = len(statuses) - statuses.count("completed")
        return f"unfinished ({missing} of {len(statuses)} cells)" if missing else "completed"

    def edge_warnings(self) -> list[str]:
        """Say where a search chose its least or greatest value, since a better may lie beyond."""
        if not self.validation:
            return []
        points = [runs[0].cell.searched for runs in self.candidates.values()]
        warnings = []
        for key, chosen in self.candidates[self.chosen][0].cell.searched.items():
            tried: list[Any] = [point.get(key) for point in points]
            if not all(type(one) in (int, float) for one in tried) or not chosen:
                continue  # nothing lies below 0
            numbers = sorted(set(tried))
            if len(numbers) > 1 and chosen in (numbers[0], numbers[-1]):
                edge, way = ("least", "lower") if chosen == numbers[0] else ("greatest", "higher")
                warnings.append(
                    f"for {self.label}, the search chose {short(key)}={format_value(chosen)}, the {edge} "
                    f"value at the edge of its grid. A {way} one may be better."
                )
        return warnings

    def values(self, key: str) -> list[float]:
        return [run.summary[key] for run in self.runs.values() if run.summary[key] is not None]


def _on_common(points: dict[str, list[Run]]) -> dict[str, float]:
    """Each point's validation accuracy, summed over the clients that all the points have scored."""
    scores = {
        point: {
            (run.cell.seed, client): value
            for run in runs
            for client, value in run.by_client("val_accuracy").items()
        }
        for point, runs in points.items()
    }
    common = sorted(set.intersection(*map(set, scores.values())))
    return {point: sum(own[key] for key in common) for point, own in scores.items()}


def short(key: str) -> str:
    return key.removeprefix("method-args.")


@dataclass
class Results:
    name: str
    baseline: str
    rows: list[Row]

    def partner(self, row: Row, method: str) -> Row | None:
        """The one row of `method` that was run under the same conditions as `row`."""
        matches = [
            other
            for other in self.rows
            if other.method == method
            and all(row.varied.get(key, value) == value for key, value in other.varied.items())
        ]
        return matches[0] if len(matches) == 1 and matches[0] is not row else None

    def gains(self, row: Row, method: str) -> list[list[float]]:
        """By seed, each client's accuracy minus its own under `method`, on the same images."""
        gains = [
            [
                own - other.accuracies[c]
                for c, own in run.accuracies.items()
                if c in other.accuracies
            ]
            for run, other in self.pairs(row, method)
            if run.has_split_of(other)
        ]
        return [one for one in gains if one]

    def gains_over_local(self, row: Row) -> list[float]:
        return [gain for of_seed in self.gains(row, "local") for gain in of_seed]

    def comparison_warnings(self) -> list[str]:
        warnings = []
        for row in self.rows:
            for method in dict.fromkeys([self.baseline, "local"]):
                pairs = self.pairs(row, method)
                if not all(run.has_split_of(other) for run, other in pairs):
                    warnings.append(
                        f"{row.label} and {method} have different splits, so they are not compared."
                    )
                elif any(run.accuracies.keys() != other.accuracies.keys() for run, other in pairs):
                    warnings.append(
                        f"{row.label} is compared with {method} on the clients that both scored."
                    )
        return warnings

    def pairs(self, row: Row, method: str) -> list[tuple[Run, Run]]:
        others = partner.runs if (partner := self.partner(row, method)) else {}
        return [(run, others[seed]) for seed, run in row.runs.items() if seed in others]


def read_results(out: Path) -> Results:
    record = read_record(out / SWEEP_FILE, SweepRecord, SWEEP_FORMAT)
    rows: dict[tuple[str, str], Row] = {}
    for cell in record.cells:
        row = rows.setdefault(
            (cell.method, format_value(cell.varied)), Row(cell.method, cell.varied, {})
        )
        point = ", ".join(
            f"{short(key)}={format_value(value)}" for key, value in cell.searched.items()
        )
        row.candidates.setdefault(point, []).append(Run(cell, RunFolder(out / cell.folder)))
    return Results(record.name, record.baseline, list(rows.values()))
