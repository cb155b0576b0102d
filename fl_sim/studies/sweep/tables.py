"""A sweep's tables."""

from collections.abc import Sequence
from typing import Any

from fl_sim.io.text import csv_text
from fl_sim.metrics.auc import AUC
from fl_sim.metrics.metric import LOSS, Metric
from fl_sim.reports.costs import flops_or_reason
from fl_sim.reports.score_tables import digits_of, with_unit
from fl_sim.reports.table_formats import Table, byte_size
from fl_sim.server.summary_metrics import mean_of_defined
from fl_sim.settings.layers import format_value
from fl_sim.studies.sweep.main_table import main_table
from fl_sim.studies.sweep.results import Row, SweepResults, coverage_of, row_label
from fl_sim.studies.sweep.rows import other_metrics, sample_std
from fl_sim.tasks.task import Task
from fl_sim.utils.terminal import percent

RowValues = list[tuple[Row, dict[str, Any]]]
"""Each row with its numbers, as `row_values` computes them."""


def flat_rows(by_row: RowValues) -> list[dict[str, Any]]:
    axes = list(dict.fromkeys(key for row, _ in by_row for key in row.varied))
    return [
        {"method": row.method} | {key: row.varied.get(key) for key in axes} | values
        for row, values in by_row
    ]


def rows_csv(by_row: RowValues) -> str:
    axes = list(dict.fromkeys(key for row, _ in by_row for key in row.varied))
    lines = [
        [row.method, *(_csv_value(row.varied.get(key, "")) for key in axes), *values.values()]
        for row, values in by_row
    ]
    value_names = list(by_row[0][1])
    return csv_text([["method", *axes, *value_names], *lines])


def _csv_value(value: object) -> object:
    return value if type(value) in (int, float) else format_value(value)


def clients_csv(results: SweepResults) -> str:
    metrics = [results.task.headline, *other_metrics(results.task)]
    keys = [*(metric.name for metric in metrics), "n_train", "n_test"]
    lines = [
        [row.label, seed, name, *(client[key] for key in keys)]
        for row in results.rows
        for seed, run in row.runs.items()
        for name, client in run.summary["clients"].items()
    ]
    return csv_text([["row", "seed", "client", *keys], *lines])


def sweep_tables(results: SweepResults, by_row: RowValues) -> list[Table]:
    tables = [
        main_table(results),
        _target_table(results),
        _headline_table(results, by_row),
        _overall_table(results.task, by_row),
        _other_metrics_table(results.task, by_row),
        _logged_table(results, by_row),
        _cost_table(by_row),
        _search_table(results),
    ]
    return [table for table in tables if table.rows]


def _row_name(row: Row, values: dict[str, Any]) -> str:
    """Name a row, with the values that its search chose and whatever is missing from it."""
    status = row.status if row.status != "completed" else ""
    notes = [values["chosen"], status, coverage_of(list(row.runs.values()))]
    return row.label + "".join(f" ({note})" for note in notes if note)


def _headings(title: str, metrics: Sequence[Metric]) -> tuple[str, list[str]]:
    """Return a title and a header for each metric. A unit that they all share is in the title."""
    if len({metric.unit for metric in metrics}) == 1:
        return with_unit(title, metrics[0]), [metric.title for metric in metrics]
    return title, [with_unit(metric.title, metric) for metric in metrics]


def _headline_table(results: SweepResults, by_row: RowValues) -> Table:
    metric = results.task.headline
    columns = {
        metric.mean_key: "Mean",
        "std_across_seeds": "SD across seeds",
        "std_across_clients": "SD across clients",
        "worst_tenth": "Worst tenth",
    }
    rows = [
        [
            _row_name(row, values),
            str(values["seeds"]),
            *(metric.number(values[key]) for key in columns),
            percent(values["beat_local_percent"]),
            _gain_cell(metric, values),
        ]
        for row, values in by_row
    ]
    beat_local = "Beat Local" if metric.unit == "%" else "Beat Local, %"
    gain = f"Gain over {results.baseline} (95% CI)"
    header = ["Method", "Seeds", *columns.values(), beat_local, gain]
    notes = [
        "Each client is scored on its own test split, after the last round or the one that "
        "patience chose. The interval is paired by seed, and needs two seeds. Beat Local needs "
        "the method local in the sweep."
    ]
    if not metric.higher_is_better:
        notes.append(f"Lower is better, so a gain is a decrease in the {metric.words}.")
    notes += [*results.comparison_warnings(), *_subset_notes(results)]
    return Table(with_unit(metric.title, metric), header, rows, notes)


def _gain_cell(metric: Metric, values: dict[str, Any]) -> str:
    gain, low, high = (
        values[key] for key in ("gain_over_baseline", "gain_ci95_low", "gain_ci95_high")
    )
    if gain is None:
        return "n/a"
    digits = digits_of(metric)
    text = f"{gain:+{digits}}"
    if low is not None:
        text += f" ({low:+{digits}} to {high:+{digits}})"
    return text


def _subset_notes(results: SweepResults) -> list[str]:
    shares = {run.plan.settings.subset for run in results.chosen_runs} - {1}
    return [f"On a seeded {100 * share:g}% of the images." for share in sorted(shares)]


def _overall_table(task: Task, by_row: RowValues) -> Table:
    metrics = task.reported_metrics
    rows = []
    for row, values in by_row:
        scores = [values[f"overall_{metric.name}"] for metric in metrics]
        if scores and scores[0] is not None:
            cells = [metric.number(score) for metric, score in zip(metrics, scores, strict=True)]
            rows.append([_row_name(row, values), *cells])
    title, header = _headings("All the test images together", metrics)
    return Table(title, ["Method", *header], rows)


def _other_metrics_table(task: Task, by_row: RowValues) -> Table:
    metrics = other_metrics(task)
    has_auc = AUC in task.metrics
    title, header = _headings("Medical metrics" if has_auc else "Other metrics", metrics)
    if not metrics:
        return Table(title, header, [])
    rows = []
    for row, values in by_row:
        cells = [metric.number(values[metric.name]) for metric in metrics]
        if has_auc:
            cells.append(str(values["auc_undefined_clients"]))
        rows.append([_row_name(row, values), *cells])
    note = "Means over clients."
    if has_auc:
        header.append("Clients without AUC")
        note = (
            "Means over clients, each on the classes that it has. AUC is undefined for a client "
            "whose test images are all of one class: those are left out of its mean, and counted "
            "over all seeds."
        )
    return Table(title, ["Method", *header], rows, [note])


def _logged_table(results: SweepResults, by_row: RowValues) -> Table:
    names = results.logged_names
    rows = [
        [
            _row_name(row, values),
            *("n/a" if values[n] is None else f"{values[n]:.4g}" for n in names),
        ]
        for row, values in by_row
        if any(values[name] is not None for name in names)
    ]
    note = "The last value under each name, as the mean over the clients and then the seeds."
    return Table("The methods' own values", ["Method", *names], rows, [note])


def _cost_table(by_row: RowValues) -> Table:
    header = [
        "Method",
        "Sent up",
        "Sent down",
        "Private parameters",
        "Training MFLOPs",
        "Inference MFLOPs",
        "Seconds",
        "Sent down for training",
    ]
    rows = [[_row_name(row, values), *_cost_cells(values)] for row, values in by_row]
    note = (
        "Bytes and seconds are for a whole run. Sent down includes evaluation. FLOPs are "
        "for one image, and in training for one local epoch."
    )
    reasons = {
        row.method: flops_or_reason(row.first_run.plan)
        for row, values in by_row
        if row.first_run and values["training_flops"] is None
    }
    missing = [f"{method} has no FLOPs: {reason}." for method, reason in reasons.items()]
    return Table("Cost", header, rows, [note, *missing])


def _cost_cells(values: dict[str, Any]) -> list[str]:
    if not values["seeds"]:
        return ["n/a"] * 7
    megaflops = [
        "n/a" if values[key] is None else f"{values[key] / 1e6:,.1f}"
        for key in ("training_flops", "inference_flops")
    ]
    return [
        byte_size(values["bytes_up"]),
        byte_size(values["bytes_down"]),
        f"{values['private_parameters']:,}",
        *megaflops,
        f"{values['seconds']:.0f}",
        byte_size(values["bytes_down_training"]),
    ]


def _search_table(results: SweepResults) -> Table:
    rows = []
    for row in results.rows:
        for point in filter(None, row.runs_by_point):
            chosen = "yes" if point == row.chosen and row.validation else ""
            rows.append([row.label, point, _validation_cell(row, point), chosen])
    labels = sorted({run.selection_metric.axis_label for run in results.chosen_runs})
    header = ["Method", "Values", f"Validation {' or '.join(labels)}", "Chosen"]
    note = (
        "Chosen on the validation split alone, by the mean over seeds, among the values that "
        "lost the fewest clients."
    )
    return Table("Search", header, rows, [note])


def _validation_cell(row: Row, point: str) -> str:
    if point not in row.validation:
        return "n/a"
    runs = row.runs_by_point[point]
    text = validation_text(runs[0].selection_metric, row.validation[point])
    among = coverage_of(runs)
    return f"{text} ({among})" if among else text


def validation_text(metric: Metric, score: float | None) -> str:
    """Write a validation score. Losses get a fixed number of decimals, so that they line up."""
    if metric is LOSS and score is not None:
        return f"{score:.3f}"
    return metric.number(score)


def _target_table(results: SweepResults) -> Table:
    """Tabulate leave-one-domain-out scores, with a column for each target."""
    metric = results.task.headline
    by_method: dict[str, dict[str, Row]] = {}
    for row in results.rows:
        target = row.varied.get("target")
        if not target and row.first_run:
            target = row.first_run.plan.settings.target
        if target:
            label = row_label(row.method, row.varied, without="target")
            by_method.setdefault(label, {})[str(target)] = row
    targets = list(dict.fromkeys(target for rows in by_method.values() for target in rows))
    lines = []
    for label, by_target in by_method.items():
        rows = [by_target.get(target) for target in targets]
        mean = _mean_over_targets(rows, metric.target_key)
        validation = _mean_over_targets(rows, metric.val_key)
        cells = [*(_target_cell(metric, row) for row in rows), metric.number(mean)]
        cells.append(metric.number(validation))
        among = coverage_of([run for row in by_target.values() for run in row.runs.values()])
        if among and validation is not None:
            cells[-1] += f" ({among})"
        lines.append([label, *cells])
    title = with_unit(f"{metric.title} on the domain left out", metric)
    notes = [
        "The target is scored once, after the last round. ± is the SD across seeds.",
        *_subset_notes(results),
    ]
    return Table(title, ["Method", *targets, "Mean", "Source validation"], lines, notes)


def _target_cell(metric: Metric, row: Row | None) -> str:
    if row is None:
        return "n/a"
    if row.status != "completed":
        return row.status
    scores = row.values(metric.target_key)
    text = metric.number(mean_of_defined(scores))
    if len(scores) > 1:
        text += f" ± {metric.number(sample_std(scores))}"
    return text


def _mean_over_targets(rows: list[Row | None], key: str) -> float | None:
    """Average over the seeds and then the targets, or return None if any target lacks a value."""
    means = [mean_of_defined(row.values(key)) if row else None for row in rows]
    return None if None in means else mean_of_defined(means)
