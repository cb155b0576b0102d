"""The plots of a clinical evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fl_sim.metrics.auc import curves
from fl_sim.metrics.calibration import reliability_curve
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.state import MetricState
from fl_sim.reports.drawing import BLUE, clipped, drawing, name_ticks, print_counts
from fl_sim.reports.page import Picture

_MAX_NAMED = 10
_MAX_POINTS = 400
_GRID = np.linspace(0, 1, 201)

Line = tuple[np.ndarray, np.ndarray]


def confusion(counts: np.ndarray, classes: Sequence[str]) -> Picture:
    """Draw a confusion matrix, shaded by the share of each true class."""
    inches = min(8.0, 2.6 + 0.3 * len(classes))
    shares = 100 * counts / counts.sum(axis=1, keepdims=True).clip(1)
    with drawing(inches, inches + 1.5) as (figure, picture):
        axes = figure.subplots()
        shading = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100, interpolation="nearest")
        figure.colorbar(shading, label="% of the true class", shrink=0.8)
        print_counts(axes, counts, shares > 55)
        name_ticks(axes, classes)
        name_ticks(axes, classes, vertical=True)
        if len(classes) * max(map(len, classes)) > 9 * inches:
            axes.tick_params("x", labelrotation=90)
        axes.set(xlabel="predicted", ylabel="true")
    return picture


def curves_by_class(metric_state: MetricState, classes: Sequence[str]) -> Picture:
    lines = {
        classes[label]: _lines(metric_state, label) for label in metric_state.classes_with_auc()
    }
    return _three_panels(lines, {"": metric_state}, classes)


def curves_by_client(clients: Mapping[str, MetricState], classes: Sequence[str]) -> Picture:
    lines = {name: _mean_lines(one) for name, one in clients.items()}
    return _three_panels(lines, clients, classes)


def _lines(metric_state: MetricState, label: int) -> list[Line]:
    """Return one class's ROC and precision-recall curves, thinned for drawing."""
    fpr, tpr, precision = curves(metric_state, label)
    kept = np.unique(np.linspace(0, len(tpr) - 1, _MAX_POINTS).round().astype(int))
    return [(fpr[kept], tpr[kept]), (tpr[kept], precision[kept])]


def _mean_lines(metric_state: MetricState) -> list[Line]:
    """Average the curves of a client's classes. With two classes, the second's are enough."""
    labels = metric_state.classes_with_auc()
    if not labels:
        return []
    if metric_state.task.is_binary(len(metric_state.counts)):
        return _lines(metric_state, 1)
    by_class = [curves(metric_state, label) for label in labels]
    roc = [np.interp(_GRID, fpr, tpr) for fpr, tpr, _ in by_class]
    precisions = [precision[np.searchsorted(tpr, _GRID)] for _, tpr, precision in by_class]
    return [(_GRID, np.mean(roc, axis=0)), (_GRID, np.mean(precisions, axis=0))]


def _three_panels(
    lines: Mapping[str, list[Line]], calibrated: Mapping[str, MetricState], classes: Sequence[str]
) -> Picture:
    """Draw ROC, precision-recall and reliability curves. A state named "" is drawn in black."""
    named = len(lines) <= _MAX_NAMED
    handles = {}

    def style(number: int) -> dict[str, Any]:
        return {"color": f"C{number}"} if named else {"color": BLUE, "alpha": 0.3, "lw": 0.8}

    with drawing(3.7) as (figure, picture):
        roc, precision, reliability = figure.subplots(1, 3)
        for number, (name, pair) in enumerate(lines.items()):
            for axes, (x, y) in zip((roc, precision), pair, strict=False):
                steps = "steps-pre" if axes is precision else "default"
                (handles[name],) = axes.plot(100 * x, 100 * y, ds=steps, **style(number))
        for number, (name, state) in enumerate(calibrated.items()):
            predicted, observed, images = reliability_curve(state)
            look = style(number) if name else {"color": "black"}
            reliability.plot(100 * predicted, 100 * observed, **look | {"lw": 0.8})
            if named or not name:
                sizes = 6 + 90 * images / images.sum()
                reliability.scatter(100 * predicted, 100 * observed, sizes, clip_on=False, **look)
        task = next(iter(calibrated.values())).classification
        predicted_label = clipped(task.calibration_axis_label(classes), 37)
        _label(roc, "ROC", "100 - specificity", "sensitivity")
        _label(precision, "Precision and recall", "sensitivity", "positive predictive value")
        _label(reliability, "Reliability", predicted_label, "observed frequency")
        for axes in (roc, reliability):
            axes.plot([0, 100], [0, 100], color="grey", ls=":", lw=1)
        if named and handles:
            labels = [clipped(name, 26) for name in handles]
            figure.legend(
                list(handles.values()), labels, loc="outside lower center", ncols=5, frameon=False
            )
    return picture


def _label(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set(title=title, xlabel=f"{x}, %", ylabel=f"{y}, %", xlim=(-2, 102), ylim=(-2, 102))


def intervals(rows: Mapping[str, Estimate], label: str, reference: float) -> Picture:
    """Draw a forest plot: each row's estimate and interval, against a reference line."""
    row_height = 0.3 if len(rows) < 24 else 0.16
    with drawing(0.9 + row_height * len(rows)) as (figure, picture):
        axes = figure.subplots()
        values, lows, highs = np.array(list(rows.values())).T
        axes.hlines(range(len(rows)), lows, highs, color=BLUE)
        axes.scatter(values, range(len(rows)), s=20, color=BLUE)
        axes.axvline(reference, color="grey", lw=1)
        axes.set_yticks(range(len(rows)), list(map(clipped, rows)))
        axes.set(xlabel=label, ylim=(len(rows) - 0.5, -0.5))
    return picture


def forest(names: Sequence[str], panels: Mapping[str, Sequence[Estimate | None]]) -> Picture:
    """Draw a forest plot for each score, side by side. Each panel has an estimate for each name."""
    row_height = 0.3 if len(names) < 24 else 0.16
    with drawing(0.9 + row_height * len(names)) as (figure, picture):
        all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (label, estimates) in zip(all_axes, panels.items(), strict=True):
            for row, estimate in enumerate(estimates):
                if estimate:
                    axes.hlines(row, estimate.low, estimate.high, color=BLUE)
                    axes.plot(estimate.value, row, "o", ms=4, color=BLUE)
            axes.grid(axis="x", alpha=0.25)
            axes.set(xlabel=clipped(label), ylim=(len(names) - 0.5, -0.5))
        all_axes[0].set_yticks(range(len(names)), list(map(clipped, names)))
    return picture


def positive_curves(state: MetricState, label: int, words: str) -> Picture:
    """Draw the curves of the `positive` classes against the rest, from their merged state."""
    return _three_panels({words: _lines(state, label)}, {"": state}, ("", words))


def heat_map(rows: Mapping[str, Sequence[float]], sites: Sequence[str], label: str) -> Picture:
    """Draw the score of each row's model at each site. A score that is NaN stays blank."""
    scores = np.array(list(rows.values()))
    inches = min(8.0, 2.2 + 0.4 * len(sites))
    with drawing(inches, inches + 2) as (figure, picture):
        axes = figure.subplots()
        shading = axes.imshow(scores, cmap="Blues", aspect="auto", interpolation="nearest")
        figure.colorbar(shading, label=label, shrink=0.8)
        known = np.nan_to_num(scores)
        print_counts(axes, scores, np.asarray(shading.norm(known)) > 0.55, zeros=True)
        name_ticks(axes, sites)
        name_ticks(axes, list(rows), vertical=True)
        axes.set(xlabel="tested at", ylabel="trained at")
    return picture
