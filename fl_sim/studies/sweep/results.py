"""A sweep folder's runs, gathered into the rows of its table."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fl_sim.io.files import read_record
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.results import EvaluationResults
from fl_sim.protocol.plan import Plan
from fl_sim.protocol.record import Record
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.results.evaluation import evaluation_results
from fl_sim.runs.results.summary import load_summary
from fl_sim.server.state import State
from fl_sim.settings.fields import Settings
from fl_sim.settings.layers import format_value
from fl_sim.studies.sweep.grid import Cell
from fl_sim.studies.sweep.redo import is_outdated
from fl_sim.tasks.registry import task_for
from fl_sim.tasks.task import Task
from fl_sim.utils.terminal import coverage

SWEEP_FILE = "sweep.json"
_TIE_DIGITS = 9  # beyond these, two validation scores differ only by rounding
SWEEP_FORMAT = 1


class SweepRecord(Record):
    """The contents of sweep.json."""

    format: int = SWEEP_FORMAT
    name: str
    baseline: str
    cells: list[Cell]


@dataclass
class Run:
    """A cell, and whatever its run folder holds so far."""

    cell: Cell
    folder: RunFolder

    @cached_property
    def summary(self) -> dict[str, Any]:
        return load_summary(self.folder) if self.folder.plan_file.exists() else {}

    @cached_property
    def plan(self) -> Plan:
        return self.folder.read_plan()

    @cached_property
    def state(self) -> State:
        """The reported round's state, without its tensors."""
        reported = self.folder.reported_state(self.folder.read_state())
        return State(reported.plan, {}, reported.checkpoint)

    @cached_property
    def results(self) -> EvaluationResults | None:
        if self.status != "completed" or not self.folder.checkpoint_file.exists():
            return None
        return evaluation_results(self.folder, self.state)

    @property
    def task(self) -> Task:
        return task_for(self.plan.settings)

    @property
    def selection_metric(self) -> Metric:
        """The metric that `select-by` names."""
        return self.task.selection_metric(self.plan.settings)

    @property
    def status(self) -> str:
        return str(self.summary.get("status", "not run"))

    @cached_property
    def is_outdated(self) -> bool:
        return is_outdated(self.folder.path)

    @cached_property
    def scores(self) -> dict[str, float]:
        """The headline test score of each client that has one."""
        return self.by_client(self.task.headline.name)

    @property
    def val_score(self) -> Any:
        """The validation score that `select-by` names, or None."""
        if self.status != "completed":
            return None
        metric = self.selection_metric
        is_clients_mean = metric is self.task.headline and not metric.needs_every_class
        return self.summary[metric.val_key if is_clients_mean else "val_score"]

    def by_client(self, key: str) -> dict[str, float]:
        clients = self.summary["clients"].items()
        return {name: client[key] for name, client in clients if client[key] is not None}

    @property
    def lost_clients(self) -> int:
        """The number of clients that have images to be scored on, and no score."""
        metric = self.task.headline
        return sum(
            (client["n_test"] > 0 and client[metric.name] is None)
            or (client["n_val"] > 0 and client[metric.val_key] is None)
            for client in self.summary["clients"].values()
        )

    def has_split_of(self, other: "Run") -> bool:
        """Say whether each client has the same images in both runs, and not just the same name."""
        return _client_fingerprints(self.plan) == _client_fingerprints(other.plan)


def _client_fingerprints(plan: Plan) -> dict[str, str]:
    return {name: plan.fingerprints[f"images of {name}"] for name in plan.split_sizes}


def coverage_of(runs: list[Run]) -> str:
    """Say how many clients were scored in the run that scored the fewest, or "" if all were."""
    counts = [(len(run.scores), len(run.summary["clients"])) for run in runs]
    scored, clients = min(counts, key=lambda pair: pair[0] / pair[1], default=(0, 0))
    text = coverage(scored, clients)
    if text and len(set(counts)) > 1:
        text += " in a seed"
    return text


def short_key(key: str) -> str:
    return key.removeprefix("method-args.")


def row_label(method: str, varied: dict[str, Any], without: str = "") -> str:
    """Name a method and its settings, leaving out the setting `without`."""
    kept = {key: value for key, value in varied.items() if key != without}
    return ", ".join([method, *_assignments(kept)])


def _assignments(settings: dict[str, Any]) -> list[str]:
    return [f"{short_key(key)}={format_value(value)}" for key, value in settings.items()]


@dataclass
class Row:
    """One row of a sweep's table: the cells that differ only in seed and searched values."""

    method: str
    varied: dict[str, Any]
    runs_by_point: dict[str, list[Run]]
    """The runs of each searched point, one for each seed. Without a search, the point is ""."""

    @property
    def label(self) -> str:
        return row_label(self.method, self.varied)

    @property
    def all_runs(self) -> list[Run]:
        return [run for runs in self.runs_by_point.values() for run in runs]

    @cached_property
    def validation(self) -> dict[str, float]:
        """The mean validation score of each point at which every seed finished."""
        return {
            point: float(np.mean([run.val_score for run in runs]))
            for point, runs in self.runs_by_point.items()
            if all(run.val_score is not None for run in runs)
        }

    @cached_property
    def chosen(self) -> str:
        """The best of the points that lost the fewest clients. Losing one can improve a mean."""
        if not self.validation:
            return next(iter(self.runs_by_point))
        lost = {
            point: sum(run.lost_clients for run in self.runs_by_point[point])
            for point in self.validation
        }
        fewest = min(lost.values())
        eligible = {point: self.runs_by_point[point] for point in lost if lost[point] == fewest}
        run = next(iter(eligible.values()))[0]
        metric = run.selection_metric
        # Of the validation scores, a summary has only the headline's for each client.
        is_known_by_client = metric is run.task.headline and not run.plan.server.n_val
        scores = self.validation
        if fewest and is_known_by_client:
            scores = _sums_over_common_clients(eligible, metric)
        best = max if metric.higher_is_better else min
        return best(eligible, key=lambda point: round(scores[point], _TIE_DIGITS))

    @cached_property
    def runs(self) -> dict[int, Run]:
        """The chosen point's completed runs, by seed."""
        runs = self.runs_by_point[self.chosen]
        return {run.cell.seed: run for run in runs if run.status == "completed"}

    @property
    def first_run(self) -> Run | None:
        return next(iter(self.runs.values()), None)

    @property
    def outdated_cells(self) -> int:
        return sum(run.is_outdated for run in self.all_runs)

    @property
    def status(self) -> str:
        statuses = [run.status for run in self.all_runs]
        if self.outdated_cells:
            return f"outdated ({self.outdated_cells} of {len(statuses)} cells)"
        failed = statuses.count("failed")
        if failed:
            return f"failed ({failed} of {len(statuses)} cells)"
        missing = len(statuses) - statuses.count("completed")
        return f"unfinished ({missing} of {len(statuses)} cells)" if missing else "completed"

    def edge_warnings(self) -> list[str]:
        """Say where a search chose its least or greatest value, since a better may lie beyond."""
        scores = [round(score, _TIE_DIGITS) for score in self.validation.values()]
        if not scores or scores.count(round(self.validation[self.chosen], _TIE_DIGITS)) > 1:
            return []  # a tie shows no trend towards the edge
        points = [runs[0].cell.searched for runs in self.runs_by_point.values()]
        warnings = []
        for key, chosen in self.runs_by_point[self.chosen][0].cell.searched.items():
            tried: list[Any] = [point.get(key) for point in points]
            if not all(type(value) in (int, float) for value in tried):
                continue
            if not chosen:  # nothing lies below 0
                continue
            numbers = sorted(set(tried))
            if len(numbers) > 1 and chosen in (numbers[0], numbers[-1]):
                edge, way = ("least", "lower") if chosen == numbers[0] else ("greatest", "higher")
                warnings.append(
                    f"for {self.label}, the search chose {short_key(key)}={format_value(chosen)}, "
                    f"the {edge} value at the edge of its grid. A {way} one may be better."
                )
        return warnings

    def values(self, key: str) -> list[float]:
        """List one key of the summaries over the seeds, where it is defined."""
        return [run.summary[key] for run in self.runs.values() if run.summary[key] is not None]


def _sums_over_common_clients(points: dict[str, list[Run]], metric: Metric) -> dict[str, float]:
    """Sum each point's validation scores over the clients that all the points have scored."""
    scores = {
        point: {
            (run.cell.seed, client): value
            for run in runs
            for client, value in run.by_client(metric.val_key).items()
        }
        for point, runs in points.items()
    }
    common = sorted(set.intersection(*map(set, scores.values())))
    return {point: sum(by_client[key] for key in common) for point, by_client in scores.items()}


@dataclass
class SweepResults:
    """The rows of a sweep, and the comparisons between them."""

    name: str
    baseline: str
    rows: list[Row]

    @property
    def all_runs(self) -> list[Run]:
        return [run for row in self.rows for run in row.all_runs]

    @property
    def chosen_runs(self) -> list[Run]:
        return [run for row in self.rows for run in row.runs.values()]

    @cached_property
    def task(self) -> Task:
        """The task whose metrics every cell reports. If none has started, it is the default."""
        for run in self.all_runs:
            if run.folder.plan_file.exists():
                return run.task
        return task_for(Settings())

    def place(self, row: Row) -> tuple[str, str]:
        """Name a row's method, and its setting: what the grid varies for every method."""
        common = [key for key in row.varied if all(key in other.varied for other in self.rows)]
        if len({other.method for other in self.rows}) == 1:  # its own arguments make the lines
            common = [key for key in common if not key.startswith("method-args.")]
        own = {key: value for key, value in row.varied.items() if key not in common}
        setting = _assignments({key: row.varied[key] for key in common})
        return row_label(row.method, own), ", ".join(setting)

    @cached_property
    def logged_names(self) -> list[str]:
        return sorted({name for run in self.chosen_runs for name in run.summary.get("logged", ())})

    def partner(self, row: Row, method: str) -> Row | None:
        """Find the one other row of `method` that was run under the same conditions as `row`."""
        matches = [
            other
            for other in self.rows
            if other.method == method
            and all(row.varied.get(key, value) == value for key, value in other.varied.items())
        ]
        return matches[0] if len(matches) == 1 and matches[0] is not row else None

    def pairs(self, row: Row, method: str) -> list[tuple[Run, Run]]:
        """Pair each of a row's runs with the run of `method` that has the same seed."""
        partner = self.partner(row, method)
        others = partner.runs if partner else {}
        return [(run, others[seed]) for seed, run in row.runs.items() if seed in others]

    def gains(self, row: Row, method: str) -> list[list[float]]:
        """List by seed how much better each client does than under `method`, on the same split."""
        by_seed = []
        for run, other in self.pairs(row, method):
            clients = [client for client in run.scores if client in other.scores]
            if not (clients and run.has_split_of(other)):
                continue
            sign = 1 if self.task.headline.higher_is_better else -1
            by_seed.append([sign * (run.scores[name] - other.scores[name]) for name in clients])
        return by_seed

    def gains_over_local(self, row: Row) -> list[float]:
        return [gain for of_seed in self.gains(row, "local") for gain in of_seed]

    def comparison_warnings(self) -> list[str]:
        warnings = []
        for row in self.rows:
            if row.outdated_cells:
                warnings.append(
                    f"{row.label} has results from before an edit. --redo replaces them."
                )
            for method in dict.fromkeys([self.baseline, "local"]):
                pairs = self.pairs(row, method)
                if not all(run.has_split_of(other) for run, other in pairs):
                    warnings.append(
                        f"{row.label} and {method} have different splits, so they are not compared."
                    )
                elif any(run.scores.keys() != other.scores.keys() for run, other in pairs):
                    warnings.append(
                        f"{row.label} is compared with {method} on the clients that both scored."
                    )
        return warnings


def read_results(out: Path) -> SweepResults:
    record = read_record(out / SWEEP_FILE, SweepRecord, SWEEP_FORMAT)
    rows: dict[tuple[str, str], Row] = {}
    for cell in record.cells:
        row = rows.setdefault(
            (cell.method, format_value(cell.varied)), Row(cell.method, cell.varied, {})
        )
        point = ", ".join(_assignments(cell.searched))
        row.runs_by_point.setdefault(point, []).append(Run(cell, RunFolder(out / cell.folder)))
    return SweepResults(record.name, record.baseline, list(rows.values()))
