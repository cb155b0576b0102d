"""A sweep's tables as files, and its report.html."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fl_sim import compat
from fl_sim.io.files import write_text
from fl_sim.privacy.statement import describe_total_spending, noised_figures_note
from fl_sim.reports import plots
from fl_sim.reports.page import Link, Part, Plot, write_page
from fl_sim.reports.run_report import cohort_parts, write_run_report
from fl_sim.reports.table_formats import Table, latex, markdown
from fl_sim.studies.sweep.paired import paired_tables
from fl_sim.studies.sweep.results import Row, Run, SweepResults, read_results, row_label, short_key
from fl_sim.studies.sweep.rows import row_values
from fl_sim.studies.sweep.tables import clients_csv, flat_rows, rows_csv, sweep_tables
from fl_sim.utils.errors import listing, plural

_MAX_LINES = 40
_MAX_LOGGED = 8
_MAX_SPLITS = 4
_MAX_WARNINGS = 12

_Panels = dict[str, dict[str, plots.Curve]]
_Lines = dict[str, dict[float, list[float]]]
"""For each line of a plot, the scores at each x."""


def write_missing_run_reports(out: Path) -> None:
    """Write the pages of the cells that were run with `report` false."""
    for run in read_results(out).all_runs:
        if run.folder.plan_file.exists() and not run.folder.report_file.exists():
            write_run_report(run.folder)


def write_sweep_report(out: Path, with_page: bool = True) -> list[str]:
    """Write a sweep's tables and report.html, and return the warnings at the top of that page."""
    results = read_results(out)
    by_row = [(row, row_values(row, results)) for row in results.rows]
    tables = sweep_tables(results, by_row) + paired_tables(results)
    write_text(out / "table.md", markdown(tables))  # scripts rely on its columns
    tables = [table.without_empty_columns() for table in tables]
    write_text(out / "table.tex", latex(tables))
    write_text(out / "table.csv", rows_csv(by_row))
    write_text(out / "clients.csv", clients_csv(results))
    runs = results.all_runs
    at_edges = [text for row in results.rows for text in row.edge_warnings()]
    warnings = results.comparison_warnings() + at_edges + _warnings_of(runs)
    if not with_page:
        (out / "report.html").unlink(missing_ok=True)
        return warnings
    unfinished = [
        [_linked(run), _status(run), run.summary.get("error", "")]
        for run in runs
        if _status(run) != "completed"
    ]
    parts = [
        Table("Unfinished cells", ["Cell", "Status", "Cause"], unfinished),
        *tables,
        *_learning_curves(results),
        *_gains(results),
        *_cost_of_privacy(results),
        *_swept_numbers(results),
        *_splits(results),
        Table("Cells", ["Cell", "Status"], [[_linked(run), _status(run)] for run in runs]),
    ]
    done = len(runs) - len(unfinished)
    lead = f"{done} of {len(runs)} cells completed. Each has its own report: see Cells."
    write_page(
        out / "report.html", f"Sweep: {results.name}", [lead, *privacy_lead(runs)], parts, warnings
    )
    return warnings


def read_rows(out: Path) -> list[dict[str, Any]]:
    results = read_results(out)
    return flat_rows([(row, row_values(row, results)) for row in results.rows])


def privacy_lead(runs: list[Run]) -> list[str]:
    """Say what the runs spend together, if they have `epsilon`."""
    plans = [run.plan for run in runs if run.folder.plan_file.exists()]
    spending = describe_total_spending([plan.settings for plan in plans])
    if not spending:
        return []
    lines = [f"{spending} Each run's report says what that covers."]
    notes = dict.fromkeys(noised_figures_note(plan) for plan in plans)
    return lines + [f"Note: {note}" for note in notes if note]


def _status(run: Run) -> str:
    return "outdated" if run.is_outdated else run.status


def _linked(run: Run) -> str:
    label, page = run.cell.label, run.folder.report_file
    return Link(label, f"{run.cell.folder}/{page.name}") if page.exists() else label


def _warnings_of(runs: list[Run]) -> list[str]:
    """List each of the cells' warnings once, with the cells that have it."""
    cells: dict[str, list[str]] = {}
    for run in runs:
        for warning in run.summary.get("warnings", ()):
            cells.setdefault(warning, []).append(f"({run.cell.label})")
    lines = []
    for warning, labels in cells.items():
        is_everywhere = len(runs) > 1 and len(labels) == len(runs)
        where = "every cell" if is_everywhere else listing(labels, most=3)
        lines.append(f"in {where}, {warning}")
    if len(lines) <= _MAX_WARNINGS:
        return lines
    more = len(lines) - _MAX_WARNINGS
    rest = f"the cells' own reports have {more} more {plural('warning', more)}."
    return [*lines[:_MAX_WARNINGS], rest]


def _history(row: Row, key: str) -> np.ndarray:
    """Return the rounds, megabytes and scores of a row, each shaped (evaluations, seeds)."""
    by_seed = []
    for run in row.runs.values():
        points = {}
        sent = 0
        for record in run.folder.read_metrics():
            sent += record["bytes_up"] + compat.training_bytes_down(record, run.plan)
            score = (record | record.get("logged", {})).get(key)
            if score is not None:
                points[record["round"]] = record["round"], sent / 1e6, score
        by_seed.append(points)
    common = [number for number in by_seed[0] if all(number in points for points in by_seed)]
    return np.array([[points[number] for number in common] for points in by_seed]).T


def _learning_curves(results: SweepResults) -> Iterator[Part]:
    metric = results.task.headline
    by_round, by_bytes = _curves_by_setting(results, metric.mean_key)
    if not by_round:
        return
    note = "Means over clients and seeds. A band runs from the lowest seed to the highest."
    if sum(bool(row.runs) for row in results.rows) > _MAX_LINES:
        note += f" The first {_MAX_LINES} rows."
    methods = [line for panel in by_round.values() for line in panel]
    picture = plots.panels(by_round, "round", metric.axis_label)
    yield Plot(f"{metric.title} over rounds", picture, note)
    picture = plots.panels(by_bytes, "megabytes for training, both ways", metric.axis_label)
    yield Plot(f"{metric.title} over bytes", picture, note)
    for name in results.logged_names[:_MAX_LOGGED]:
        by_round, _ = _curves_by_setting(results, name)
        if by_round:
            picture = plots.panels(by_round, "round", name, colour_order=methods)
            yield Plot(f"{name} over rounds", picture, note)


def _curves_by_setting(results: SweepResults, key: str) -> tuple[_Panels, _Panels]:
    """Gather a value's curves over rounds and over bytes, with a panel for each setting."""
    by_round: _Panels = {}
    by_bytes: _Panels = {}
    for row in [row for row in results.rows if row.runs][:_MAX_LINES]:
        history = _history(row, key)
        if not history.size:
            continue
        rounds, megabytes, scores = history
        line, setting = results.place(row)
        by_round.setdefault(setting, {})[line] = rounds.mean(axis=1), scores
        by_bytes.setdefault(setting, {})[line] = megabytes.mean(axis=1), scores
    return by_round, by_bytes


def _gains(results: SweepResults) -> Iterator[Part]:
    gains = {row.label: results.gains_over_local(row) for row in results.rows[:_MAX_LINES]}
    gains = {label: values for label, values in gains.items() if values}
    if not gains:
        return
    metric = results.task.headline
    if metric.unit == "%":
        x_label = f"points of {metric.words} over Local"
    else:
        x_label = f"gain over Local in {metric.axis_label}"
    note = "A dot is one client in one seed; the bar is the mean."
    yield Plot("Each client's gain over Local", plots.gains(gains, x_label), note)


def _cost_of_privacy(results: SweepResults) -> Iterator[Part]:
    """Plot the headline score against epsilon, with a flat line for a row without noise."""
    metric = results.task.headline
    lines: dict[str, dict[float | None, list[float]]] = {}
    for row in results.rows:
        if "epsilon" in row.varied and row.first_run:
            line = lines.setdefault(row_label(row.method, row.varied, without="epsilon"), {})
            line[row.first_run.plan.settings.epsilon] = row.values(metric.mean_key)
    budgets = sorted({epsilon for line in lines.values() for epsilon in line if epsilon})
    if not budgets:
        return
    curves: dict[str, plots.Curve] = {}
    for label, line in list(lines.items())[: _MAX_LINES // 2]:
        epsilons = [epsilon for epsilon in budgets if epsilon in line]
        if epsilons:
            curves[label] = epsilons, [line[epsilon] for epsilon in epsilons]
        if None in line:
            curves[f"{label}, no noise"] = budgets, [line[None]] * len(budgets)
    picture = plots.curves(curves, "epsilon", metric.axis_label, log_x=_needs_log_axis(budgets))
    note = "A smaller epsilon is more private. Runs on the same patients add theirs up."
    yield Plot("The cost of privacy", picture, note)


def _needs_log_axis(xs: list[float]) -> bool:
    return 0 < 20 * min(xs) <= max(xs)


def _swept_numbers(results: SweepResults) -> Iterator[Part]:
    """Plot the headline score against each numeric setting that was varied or searched."""
    metric = results.task.headline
    y_labels = {
        metric.mean_key: metric.axis_label,
        metric.target_key: f"target {metric.axis_label}",
        metric.val_key: f"validation {metric.axis_label}",
    }
    for (key, score_key), lines in _swept_lines(results).items():
        curves = {
            label: (sorted(line), [line[x] for x in sorted(line)])
            for label, line in list(lines.items())[:_MAX_LINES]
        }
        log_x = _needs_log_axis([x for line in lines.values() for x in line])
        picture = plots.curves(curves, short_key(key), y_labels[score_key], log_x=log_x)
        yield Plot(f"The effect of {short_key(key)}", picture)


def _swept_lines(results: SweepResults) -> dict[tuple[str, str], _Lines]:
    """Gather the lines of each plot, by its setting and its key in the summary.

    A setting in the grid is shown on test images, and a searched one on validation images.
    """
    metric = results.task.headline
    by_plot: dict[tuple[str, str], _Lines] = {}

    def add(run: Run, settings: dict[str, Any], key: str, score_key: str) -> None:
        x = settings[key]
        if type(x) not in (int, float) or key == "epsilon":  # epsilon has a plot of its own
            return
        # The targets are averaged, as in the table's Mean.
        others = {name: value for name, value in settings.items() if name not in (key, "target")}
        lines = by_plot.setdefault((key, score_key), {})
        line = lines.setdefault(row_label(run.cell.method, others), {})
        line.setdefault(x, []).append(run.summary[score_key])

    for row in results.rows:
        for run in row.all_runs:
            if run.status != "completed":
                continue
            cell = run.cell
            if run in row.runs.values():
                has_target = run.summary[metric.target_key] is not None
                for key in cell.varied:
                    add(run, cell.varied, key, metric.target_key if has_target else metric.mean_key)
            for key in cell.searched:
                add(run, cell.varied | cell.searched, key, metric.val_key)
    return by_plot


def _splits(results: SweepResults) -> Iterator[Part]:
    distinct: dict[str, Run] = {}
    for row in results.rows:
        if row.first_run:
            distinct.setdefault(repr(row.first_run.plan.split_sizes), row.first_run)
    for run in list(distinct.values())[:_MAX_SPLITS]:
        which = run.cell.label if len(distinct) > 1 else f"seed {run.cell.seed}"
        yield from cohort_parts(run.plan, f" of {which}")
