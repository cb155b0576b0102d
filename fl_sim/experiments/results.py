"""A sweep folder's runs, gathered into the rows of its table."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fl_sim.basics.files import read_record
from fl_sim.experiments.grid import Cell, shown
from fl_sim.plan import Plan, Record
from fl_sim.runs.folder import RunFolder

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
        return self.folder.read_summary()

    @cached_property
    def plan(self) -> Plan:
        return self.folder.read_plan()

    @property
    def status(self) -> str:
        return str(self.summary.get("status", "not run"))

    @cached_property
    def accuracies(self) -> dict[str, float]:
        clients = self.summary["clients"].items()
        return {name: one["accuracy"] for name, one in clients if one["accuracy"] is not None}


@dataclass
class Row:
    method: str
    varied: dict[str, Any]
    candidates: dict[str, list[Run]]
    """The runs of each searched point, one for each seed."""

    @property
    def label(self) -> str:
        return ", ".join(
            [self.method, *(f"{short(key)}={shown(value)}" for key, value in self.varied.items())]
        )

    @cached_property
    def validation(self) -> dict[str, float]:
        """The mean validation accuracy of each point at which every seed finished."""
        return {
            point: float(np.mean([run.summary["val_accuracy"] for run in runs]))
            for point, runs in self.candidates.items()
            if all(run.summary.get("val_accuracy") is not None for run in runs)
        }

    @cached_property
    def chosen(self) -> str:
        return max(
            self.validation, key=self.validation.__getitem__, default=next(iter(self.candidates))
        )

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

    def values(self, key: str) -> list[float]:
        return [run.summary[key] for run in self.runs.values() if run.summary[key] is not None]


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

    def gains_over_local(self, row: Row) -> list[float]:
        """For each client of each seed, its accuracy minus what it reached alone."""
        local = self.partner(row, "local")
        return [
            accuracy - local.runs[seed].accuracies[client]
            for seed, run in row.runs.items()
            if local and seed in local.runs
            for client, accuracy in run.accuracies.items()
            if client in local.runs[seed].accuracies
        ]


def read_results(out: Path) -> Results:
    record = read_record(out / SWEEP_FILE, SweepRecord, SWEEP_FORMAT)
    rows: dict[tuple[str, str], Row] = {}
    for cell in record.cells:
        row = rows.setdefault((cell.method, shown(cell.varied)), Row(cell.method, cell.varied, {}))
        point = ", ".join(f"{short(key)}={shown(value)}" for key, value in cell.searched.items())
        row.candidates.setdefault(point, []).append(Run(cell, RunFolder(out / cell.folder)))
    return Results(record.name, record.baseline, list(rows.values()))
