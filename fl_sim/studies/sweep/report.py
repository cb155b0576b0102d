"""A sweep's tables as files, and its report.html."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fl_sim.io.files import write_text
from fl_sim.privacy.statement import describe_total_spending, noised_figures_note
from fl_sim.reports import plots
from fl_sim.reports.page import Link, Part, Plot, write_page
from fl_sim.reports.run_report import split_plot
from fl_sim.reports.table_formats import Table, latex, markdown
from fl_sim.studies.sweep.paired import paired_tables
from fl_sim.studies.sweep.results import Results, Row, Run, read_results, short
from fl_sim.studies.sweep.rows import row_values
from fl_sim.studies.sweep.tables import clients_csv, rows_csv, sweep_tables
from fl_sim.utils.errors import listing

_MOST_LINES = 40
_MOST_SPLITS = 4
_MOST_WARNINGS = 12


def write_sweep_report(out: Path) -> list[str]:
    """Returns the warnings that head it."""
    results = read_results(out)
    by_row = [(row, row_values(row, results)) for row in results.rows]
    tables = sweep_tables(results, by_row) + paired_tables(results)
    write_text(out / "table.md", markdown(tables))
    write_text(out / "table.tex", latex(tables))
    write_text(out / "table.csv", rows_csv(by_row))
    write_text(out / "clients.csv", clients_csv(results))
    runs = [run for row in results.rows for runs in row.candidates.values() for run in runs]
    unfinished = [
        [_linked(run), run.status, run.summary.get("error", "")]
        for run in runs
        if run.status != "completed"
    ]
    parts = [
        Table("Unfinished cells", ["Cell", "Status", "Cause"], unfinished),
        *tables,
        *_curves(results),
        *_gains(results),
        *_cost_of_privacy(results),
        *_swept_numbers(results),
        *_splits(results),
        Table("Cells", ["Cell", "Status"], [[_linked(run), run.status] for run in runs]),
    ]
    at_edges = [text for row in results.rows for text in row.edge_warnings()]
    warnings = results.comparison_warnings() + at_edges + _warnings_of(runs)
    done = len(runs) - len(unfinished)
    lead = f"{done} of {len(runs)} cells completed. Each has its own report: see Cells."
    write_page(
        out / "report.html", f"Sweep: {results.name}", [lead, *privacy_lead(runs)], parts, warnings
    )
    return warnings


def privacy_lead(runs: list[Run]) -> list[str]:
    plans = [run.plan for run in runs if run.folder.plan_file.exists()]
    spending = describe_total_spending([plan.settings for plan in plans])
    if not spending:
        return []
    marks = dict.fromkeys(filter(None, map(noised_figures_note, plans)))
    return [f"{spending} Each run's report says what that covers.", *(f"Note: {m}" for m in marks)]


def _linked(run: Run) -> str:
    label, page = run.cell.label, run.folder.report_file
    return Link(label, f"{run.cell.folder}/{page.name}") if page.exists() else label


def _warnings_of(runs: list[Run]) -> list[str]:
    cells: dict[str, list[str]] = {}
    for run in runs:
        for warning in run.summary.get("warnings", ()):
            cells.setdefault(warning, []).append(f"({run.cell.label})")
    lines = [
        f"in {'every cell' if len(labels) == len(runs) > 1 else listing(labels, most=3)}, {warning}"
        for warning, labels in cells.items()
    ]
    rest = [f"the cells' own reports have {len(lines) - _MOST_WARNINGS} more warnings."]
    return lines[:_MOST_WARNINGS] + (rest if len(lines) > _MOST_WARNINGS else [])


def _by_seed(row: Row) -> np.ndarray:
    """Rounds, megabytes and accuracy, each shaped (evaluations, seeds)."""
    by_seed = []
    for run in row.runs.values():
        records = run.folder.read_metrics()
        megabytes = (
            np.cumsum([record["bytes_up"] + record["bytes_down"] for record in records]) / 1e6
        )
        by_seed.append(
            {
                r["round"]: (r["round"], mb, r["accuracy_mean"])
                for r, mb in zip(records, megabytes, strict=True)
                if r.get("accuracy_mean") is not None
            }
        )
    common = [number for number in by_seed[0] if all(number in points for points in by_seed)]
    return np.array([[points[number] for number in common] for points in by_seed]).T


def _curves(results: Results) -> Iterator[Part]:
    rows = [row for row in results.rows if row.runs]
    curves = {row.label: _by_seed(row) for row in rows[:_MOST_LINES]}
    note = "Means over clients and seeds. A band runs from the lowest seed to the highest." + (
        f" The first {_MOST_LINES} rows." if len(rows) > _MOST_LINES else ""
    )
    for title, label, column in (
        (("rounds", "round", 0), ("bytes", "megabytes sent, both ways", 1)) if curves else ()
    ):
        lines = {name: (curve[column].mean(axis=1), curve[2]) for name, curve in curves.items()}
        yield Plot(f"Accuracy over {title}", plots.curves(lines, label, "accuracy, %"), note)


def _gains(results: Results) -> Iterator[Part]:
    gains = {
        row.label: values
        for row in results.rows[:_MOST_LINES]
        if (values := results.gains_over_local(row))
    }
    if gains:
        yield Plot(
            "Each client's gain over Local",
            plots.gains(gains),
            "A dot is one client in one seed; the bar is the mean.",
        )


def _cost_of_privacy(results: Results) -> Iterator[Part]:
    lines: dict[str, dict[float | None, list[float]]] = {}
    for row in (row for row in results.rows if "epsilon" in row.varied and row.runs):
        rest = {key: value for key, value in row.varied.items() if key != "epsilon"}
        epsilon = next(iter(row.runs.values())).plan.settings.epsilon
        lines.setdefault(Row(row.method, rest, {}).label, {})[epsilon] = row.values("accuracy_mean")
    budgets = sorted({epsilon for line in lines.values() for epsilon in line if epsilon})
    curves: dict[str, plots.Curve] = {}
    for label, line in list(lines.items())[: _MOST_LINES // 2] if budgets else ():
        if own := [epsilon for epsilon in budgets if epsilon in line]:
            curves[label] = own, [line[epsilon] for epsilon in own]
        if None in line:
            curves[f"{label}, no noise"] = budgets, [line[None]] * len(budgets)
    if curves:
        yield Plot(
            "The cost of privacy",
            plots.curves(curves, "epsilon", "accuracy, %", log_x=20 * budgets[0] <= budgets[-1]),
            "A smaller epsilon is more private. Runs on the same patients add theirs up.",
        )


def _swept_numbers(results: Results) -> Iterator[Part]:
    """A line for each number: on test data if in the grid, and on validation if searched."""
    points: dict[tuple[str, str], dict[str, dict[float, list[float]]]] = {}
    for row in results.rows:
        for point, runs in row.candidates.items():
            for run in (run for run in runs if run.status == "completed"):
                cell = run.cell
                tested = (
                    "target_accuracy"
                    if run.summary["target_accuracy"] is not None
                    else "accuracy_mean"
                )
                swept = [(key, tested) for key in cell.varied if point == row.chosen]
                for key, metric in [*swept, *((key, "val_accuracy") for key in cell.searched)]:
                    values = cell.varied | (cell.searched if key in cell.searched else {})
                    if type(value := values.pop(key)) in (int, float) and key != "epsilon":
                        values.pop("target", None)  # averaged, as in the table's Mean
                        line = points.setdefault((key, metric), {}).setdefault(
                            Row(cell.method, values, {}).label, {}
                        )
                        line.setdefault(value, []).append(run.summary[metric])
    labels = {
        "accuracy_mean": "accuracy, %",
        "target_accuracy": "target accuracy, %",
        "val_accuracy": "validation accuracy, %",
    }
    for (key, metric), lines in points.items():
        curves = {
            name: (sorted(line), [line[x] for x in sorted(line)])
            for name, line in list(lines.items())[:_MOST_LINES]
        }
        xs = [x for line in lines.values() for x in line]
        yield Plot(
            f"The effect of {short(key)}",
            plots.curves(curves, short(key), labels[metric], log_x=0 < 20 * min(xs) <= max(xs)),
        )


def _splits(results: Results) -> Iterator[Part]:
    distinct: dict[str, Run] = {}
    for row in results.rows:
        if run := next(iter(row.runs.values()), None):
            distinct.setdefault(repr(run.plan.split_sizes), run)
    for run in list(distinct.values())[:_MOST_SPLITS]:
        yield from split_plot(
            run.plan,
            f"The split of {run.cell.label}"
            if len(distinct) > 1
            else f"The split of seed {run.cell.seed}",
        )
