"""A sweep's tables."""

from typing import Any

from fl_sim.io.text import csv_text
from fl_sim.reports.table_formats import Table, byte_size
from fl_sim.server.summary_metrics import mean_of_defined
from fl_sim.settings.layers import format_value
from fl_sim.studies.sweep.results import Results, Row, coverage_of
from fl_sim.studies.sweep.rows import OVERALL_SCORES, spread
from fl_sim.utils.terminal import percent

Values = list[tuple[Row, dict[str, Any]]]


def rows_csv(by_row: Values) -> str:
    axes = list({key: None for row, _ in by_row for key in row.varied})
    lines = [
        [row.method, *(_csv_value(row.varied.get(key, "")) for key in axes), *numbers.values()]
        for row, numbers in by_row
    ]
    return csv_text([["method", *axes, *by_row[0][1]], *lines])


def _csv_value(value: object) -> object:
    return value if type(value) in (int, float) else format_value(value)


def clients_csv(results: Results) -> str:
    keys = ("accuracy", "balanced_accuracy", "macro_f1", "auc", "n_train", "n_test")
    lines = [
        [row.label, seed, client, *(one[key] for key in keys)]
        for row in results.rows
        for seed, run in row.runs.items()
        for client, one in run.summary["clients"].items()
    ]
    return csv_text([["row", "seed", "client", *keys], *lines])


def sweep_tables(results: Results, by_row: Values) -> list[Table]:
    tables = [
        _left_out_domains(results),
        _accuracy(results, by_row),
        _overall(by_row),
        _medical(by_row),
        _costs(by_row),
        _search(results),
    ]
    return [table for table in tables if table.rows]


def _name(row: Row, numbers: dict[str, Any]) -> str:
    status = row.status if row.status != "completed" else ""
    remarks = [numbers["chosen"], status, coverage_of(list(row.runs.values()))]
    return row.label + "".join(f" ({remark})" for remark in remarks if remark)


def _gain(numbers: dict[str, Any]) -> str:
    gain, low, high = (
        numbers[key] for key in ("gain_over_baseline", "gain_ci95_low", "gain_ci95_high")
    )
    if gain is None:
        return "n/a"
    return f"{gain:+.1f}" + ("" if low is None else f" ({low:+.1f} to {high:+.1f})")


def _accuracy(results: Results, by_row: Values) -> Table:
    keys = (
        "accuracy_mean",
        "std_across_seeds",
        "std_across_clients",
        "worst_tenth",
        "beat_local_percent",
    )
    return Table(
        "Accuracy, %",
        [
            "Method",
            "Seeds",
            "Mean",
            "SD across seeds",
            "SD across clients",
            "Worst tenth",
            "Beat Local",
            f"Gain over {results.baseline} (95% CI)",
        ],
        [
            [_name(row, n), str(n["seeds"]), *(percent(n[key]) for key in keys), _gain(n)]
            for row, n in by_row
        ],
        [
            "Each client is scored on its own test split, after the last round or the one that "
            "patience chose. The interval is "
            "paired by seed, and needs two seeds. Beat Local needs the method local in the sweep.",
            *results.comparison_warnings(),
            *_subset_note(results),
        ],
    )


def _subset_note(results: Results) -> list[str]:
    shares = {run.plan.settings.subset for row in results.rows for run in row.runs.values()} - {1}
    return [f"On a seeded {100 * share:g}% of the images." for share in sorted(shares)]


def _overall(by_row: Values) -> Table:
    return Table(
        "All the test images together, %",
        ["Method", "Accuracy", "Balanced accuracy", "AUC"],
        [
            [_name(row, n), *(percent(n[f"overall_{key}"]) for key in OVERALL_SCORES)]
            for row, n in by_row
            if n["overall_accuracy"] is not None
        ],
    )


def _medical(by_row: Values) -> Table:
    return Table(
        "Medical metrics, %",
        ["Method", "Balanced accuracy", "Macro-F1", "AUC", "Clients without AUC"],
        [
            [
                _name(row, n),
                *(percent(n[key]) for key in ("balanced_accuracy", "macro_f1", "auc")),
                str(n["auc_undefined_clients"]),
            ]
            for row, n in by_row
        ],
        [
            "Means over clients, each on the classes that it has. AUC is undefined for a client "
            "whose test images are all of one class: those are left out of its mean, and counted "
            "over all seeds."
        ],
    )


def _costs(by_row: Values) -> Table:
    def cells(n: dict[str, Any]) -> list[str]:
        if not n["seeds"]:
            return ["n/a"] * 6
        flops = [
            "n/a" if n[key] is None else f"{n[key] / 1e6:,.1f}"
            for key in ("training_flops", "inference_flops")
        ]
        return [
            byte_size(n["bytes_up"]),
            byte_size(n["bytes_down"]),
            f"{n['private_parameters']:,}",
            *flops,
            f"{n['seconds']:.0f}",
        ]

    return Table(
        "Cost",
        [
            "Method",
            "Sent up",
            "Sent down",
            "Private parameters",
            "Training MFLOPs",
            "Inference MFLOPs",
            "Seconds",
        ],
        [[_name(row, n), *cells(n)] for row, n in by_row],
        [
            "Bytes and seconds are for a whole run. FLOPs are for one image, "
            "and in training for one local epoch."
        ],
    )


def _validation(row: Row, point: str) -> str:
    among = coverage_of(row.candidates[point]) if point in row.validation else ""
    score = row.validation.get(point)
    is_loss = score is not None and row.candidates[point][0].plan.settings.select_by == "loss"
    return (f"{score:.3f}" if is_loss else percent(score)) + (among and f" ({among})")


def _search(results: Results) -> Table:
    names = {run.plan.settings.select_by for row in results.rows for run in row.runs.values()}
    read = {name.replace("-", " ") + ", %" * (name != "loss") for name in names}
    return Table(
        "Search",
        ["Method", "Values", f"Validation {' or '.join(sorted(read))}", "Chosen"],
        [
            [
                row.label,
                point,
                _validation(row, point),
                "yes" if point == row.chosen and row.validation else "",
            ]
            for row in results.rows
            for point in row.candidates
            if point
        ],
        [
            "Chosen on the validation split alone, by the mean over seeds, among the values that "
            "lost the fewest clients."
        ],
    )


def _left_out_domains(results: Results) -> Table:
    by_method: dict[str, dict[str, Row]] = {}
    for row in results.rows:
        run = next(iter(row.runs.values()), None)
        if target := str(row.varied.get("target") or (run.plan.settings.target if run else "")):
            rest = Row(
                row.method, {key: value for key, value in row.varied.items() if key != "target"}, {}
            )
            by_method.setdefault(rest.label, {})[target] = row
    targets = list({target: None for rows in by_method.values() for target in rows})

    def cell(row: Row | None) -> str:
        if row is None or row.status != "completed":
            return row.status if row else "n/a"
        values = row.values("target_accuracy")
        return percent(mean_of_defined(values)) + (
            f" ± {spread(values):.1f}" if len(values) > 1 else ""
        )

    def mean(rows: dict[str, Row], key: str) -> str:
        means = [
            mean_of_defined(rows[target].values(key)) if target in rows else None
            for target in targets
        ]
        runs = [run for row in rows.values() for run in row.runs.values() if key == "val_accuracy"]
        among = coverage_of(runs)
        return (
            "n/a" if None in means else percent(mean_of_defined(means)) + (among and f" ({among})")
        )

    return Table(
        "Accuracy on the domain left out, %",
        ["Method", *targets, "Mean", "Source validation"],
        [
            [
                label,
                *(cell(rows.get(target)) for target in targets),
                mean(rows, "target_accuracy"),
                mean(rows, "val_accuracy"),
            ]
            for label, rows in by_method.items()
        ],
        [
            "The target is scored once, after the last round. ± is the SD across seeds.",
            *_subset_note(results),
        ],
    )
