"""The plots of runs and sweeps. Each public function draws one."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fl_sim.metrics.metric import Metric
from fl_sim.protocol.plan import SplitSizes
from fl_sim.reports.drawing import BLUE, MAX_LABELS, clipped, drawing, name_ticks, print_counts
from fl_sim.reports.page import Picture

Curve = tuple[Sequence[float], Sequence[float] | Sequence[Sequence[float]]]
"""The xs, and at each a y or one for each seed. Seeds are drawn as their mean, in a band."""

_DASHES = ("-", "--", ":", "-.")


def _lines(axes: Axes, curves: Mapping[str, Curve]) -> list[Any]:
    axes.grid(alpha=0.25)
    lines: list[Any] = []
    for i, (xs, ys) in enumerate(curves.values()):
        color = f"C{i % 10}"
        marker = "o" if len(xs) < 30 else ""
        mean = [float(np.mean(y)) for y in ys]
        least = [float(np.min(y)) for y in ys]
        most = [float(np.max(y)) for y in ys]
        lines += axes.plot(xs, mean, color=color, ls=_DASHES[i // 10 % 4], marker=marker, ms=3)
        if least != most:
            axes.fill_between(xs, least, most, color=color, alpha=0.18, lw=0, gid=f"band-{i}")
    return lines


def curves(named: Mapping[str, Curve], x_label: str, y_label: str, log_x: bool = False) -> Picture:
    with drawing(max(3.4, 0.2 * len(named) + 0.6)) as (figure, picture):
        axes = figure.subplots()
        lines = _lines(axes, named)
        axes.set(xlabel=x_label, ylabel=y_label, xscale="log" if log_x else "linear")
        if log_x:  # the default labels are mathtext, which is switched off
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")
        elif all(float(x).is_integer() for xs, _ in named.values() for x in xs):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        figure.legend(lines, list(map(clipped, named)), loc="outside right upper", frameon=False)
    return picture


def panels(
    by_panel: Mapping[str, Mapping[str, Curve]],
    x_label: str,
    y_label: str = "",
    colour_order: Sequence[str] = (),
) -> Picture:
    """Draw curves in titled panels. With a `y_label`, the panels share that axis."""
    drawn = [name for named in by_panel.values() for name in named]
    names = list(dict.fromkeys([*colour_order, *drawn]))
    columns = 2 if len(by_panel) == 4 else min(3, len(by_panel))
    rows = math.ceil(len(by_panel) / columns)
    with drawing(max(3.4, 2.4 * rows, 0.2 * len(names) + 0.6)) as (figure, picture):
        grid = figure.subplots(rows, columns, sharey=bool(y_label), squeeze=False)
        for axes, (title, named) in zip(grid.flat, by_panel.items(), strict=False):
            # A name has the same colour in every panel, even if some lack it.
            lines = _lines(axes, {name: named.get(name, ((), ())) for name in names})
            axes.set(title=clipped(title, 36), xlabel=x_label)
            if all(float(x).is_integer() for xs, _ in named.values() for x in xs):
                axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        for axes in grid.flat[len(by_panel) :]:
            axes.remove()
        for axes in grid[:, 0]:
            axes.set_ylabel(y_label)
        if any(names):
            shown = [i for i, name in enumerate(names) if name in drawn]
            labels = [clipped(names[i]) for i in shown]
            figure.legend(
                [lines[i] for i in shown], labels, loc="outside right upper", frameon=False
            )
    return picture


def learning_curves(scores: Mapping[str, Curve], loss: Curve, metric: Metric) -> Picture:
    panels = {}
    if scores:
        panels[metric.axis_label] = scores
    if loss[0]:
        panels["training loss"] = {"loss": loss}
    with drawing() as (figure, picture):
        all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, label in zip(all_axes, panels, strict=True):
            lines = _lines(axes, panels[label])
            if panels[label] is scores:
                figure.legend(lines, list(scores), loc="outside upper left", ncols=3, frameon=False)
            axes.set(xlabel="round", ylabel=label)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return picture


def client_bars(scores: Mapping[str, float], metric: Metric) -> Picture:
    names = sorted(scores, key=scores.__getitem__)
    values = [scores[name] for name in names]
    with drawing() as (figure, picture):
        axes = figure.subplots()
        if len(names) <= MAX_LABELS:
            axes.bar(range(len(names)), values, color=BLUE)
        else:
            axes.stairs(values, np.arange(len(names) + 1) - 0.5, fill=True, color=BLUE)
        axes.axhline(float(np.mean(values)), color="black", ls="--", lw=1)
        axes.set(ylabel=f"test {metric.axis_label}", xlim=(-0.7, len(names) - 0.3))
        if np.isfinite(metric.bounds).all():
            axes.set(ylim=metric.bounds)
        name_ticks(axes, names)
    return picture


def split(split_sizes: Mapping[str, SplitSizes], classes: Sequence[str]) -> Picture:
    """Draw a heatmap of each client's number of images of each class."""
    step = math.ceil(len(split_sizes) / 1000)  # more columns than pixels would not show
    names = list(split_sizes)[::step]
    counts = np.full((len(classes), len(names)), np.nan, np.float32)
    for column, name in enumerate(names):
        for label, count in split_sizes[name].class_counts.items():
            counts[label, column] = count
    with drawing(min(5.5, 2.0 + 0.2 * len(classes))) as (figure, picture):
        axes = figure.subplots()
        shading = axes.imshow(
            counts, aspect="auto", cmap="viridis_r", vmin=0, interpolation="nearest"
        )
        figure.colorbar(shading, label="images", pad=0.01)
        print_counts(axes, counts, counts > 0.4 * np.nanmax(counts))
        name_ticks(axes, names)
        name_ticks(axes, classes, vertical=True)
    return picture


def histograms(
    intensities: Mapping[str, Sequence[float]],
    sizes: Mapping[str, Sequence[float]],
    size_bins: Sequence[str],
) -> Picture:
    """Draw each site's shares of pixels by grey level, and of images by size."""
    with drawing(max(3.4, 0.2 * len(intensities) + 0.6)) as (figure, picture):
        levels, sides = figure.subplots(1, 2)
        lines = []
        width = 0.8 / len(sizes)
        for i, name in enumerate(intensities):
            shares = 100 * np.array(intensities[name])
            centres = (np.arange(len(shares)) + 0.5) * 256 / max(1, len(shares))
            lines += levels.plot(centres, shares, color=f"C{i % 10}", ls=_DASHES[i // 10 % 4])
            positions = np.arange(len(sizes[name])) - 0.4 + (i + 0.5) * width
            sides.bar(positions, 100 * np.array(sizes[name]), width, color=f"C{i % 10}")
        levels.set(xlabel="grey level", ylabel="pixels, %", xlim=(0, 256), ylim=(0, None))
        sides.set_xticks(range(len(size_bins)), size_bins, rotation=45, ha="right")
        sides.set(xlabel="longer side, pixels", ylabel="images, %")
        figure.legend(
            lines, list(map(clipped, intensities)), loc="outside right upper", frameon=False
        )
    return picture


def gains(by_row: Mapping[str, Sequence[float]], x_label: str) -> Picture:
    """Draw a strip of dots for each row, with a bar at their mean."""
    with drawing(1 + 0.38 * len(by_row)) as (figure, picture):
        axes = figure.subplots()
        for position, values in enumerate(by_row.values()):
            heights = position + np.random.default_rng(0).uniform(-0.25, 0.25, len(values))
            axes.scatter(values, heights, s=9, alpha=0.55, color=BLUE, linewidths=0)
            axes.vlines(float(np.mean(values)), position - 0.38, position + 0.38, color="black")
        axes.axvline(0, color="grey", lw=1)
        axes.set_yticks(range(len(by_row)), list(map(clipped, by_row)))
        axes.set(xlabel=x_label, ylim=(len(by_row) - 0.5, -0.5))
    return picture


def violins(histograms: Mapping[str, Sequence[Sequence[float]]], experts: Sequence[str]) -> Picture:
    """Draw a panel for each set of images, with each expert's weights from -1 to 1."""
    columns = min(4, len(histograms))
    rows = math.ceil(len(histograms) / columns)
    with drawing(3.0 * rows) as (figure, picture):
        grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
        for axes, (name, by_expert) in zip(grid.flat, histograms.items(), strict=False):
            for position, counts in enumerate(by_expert):
                smooth = np.convolve(counts, [0.25, 0.5, 0.25], "same")
                width = 0.45 * smooth / smooth.max()
                heights = (np.arange(len(counts)) + 0.5) * 2 / len(counts) - 1
                axes.fill_betweenx(
                    heights, position - width, position + width, color=f"C{position % 10}", lw=0
                )
            axes.set_xticks(
                range(len(by_expert)),
                [clipped(name, 18) for name in experts[: len(by_expert)]],
                rotation=45,
                ha="right",
            )
            axes.set(title=clipped(name, 26), ylim=(-1, 1))
        for axes in grid.flat[len(histograms) :]:
            axes.remove()
        grid[0, 0].set_ylabel("normalized weight")
    return picture
