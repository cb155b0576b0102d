"""Each function draws one plot, and returns it as an address that holds the picture itself."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fl_sim.protocol.plan import Holding
from fl_sim.reports.page import png_address

Curve = tuple[Sequence[float], Sequence[float]]

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a name with two dollar signs is still a name
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}
_WIDTH = 9.5
_MOST_LABELS = 64
_LONGEST_LABEL = 44
_BLUE = "#2f6db5"
_DASHES = ("-", "--", ":", "-.")


class _Drawing:
    address = ""

    def __init__(self, height: float) -> None:
        self.figure = Figure((_WIDTH, height), dpi=120, layout="constrained")


@contextmanager
def _drawing(height: float = 3.4) -> Iterator[_Drawing]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the tables still show such names
        yield (drawing := _Drawing(height))
        drawing.figure.savefig(png := io.BytesIO(), format="png", metadata={"Software": None})
    drawing.address = png_address(png.getvalue())


def _clipped(name: str, most: int = _LONGEST_LABEL) -> str:
    return name if len(name) <= most else f"{name[: most // 2 - 1]}…{name[-most // 2 :]}"


def _name_ticks(axes: Axes, names: Sequence[str], vertical: bool = False) -> None:
    step = -(-len(names) // (_MOST_LABELS // 2 if vertical else _MOST_LABELS))
    positions, labels = range(0, len(names), step), [_clipped(name, 22) for name in names[::step]]
    if vertical:
        axes.set_yticks(positions, labels, fontsize=7)
    else:
        crowded = len(labels) * max(map(len, labels)) > 90
        axes.set_xticks(
            positions, labels, rotation=90 if crowded else 0, fontsize=7 if crowded else 9
        )


def _lines(axes: Axes, curves: Mapping[str, Curve]) -> list[Any]:
    axes.grid(alpha=0.25)
    return [
        axes.plot(
            *curve,
            color=f"C{i % 10}",
            ls=_DASHES[i // 10 % 4],
            marker="o" if len(curve[0]) < 30 else "",
            ms=3,
        )[0]
        for i, curve in enumerate(curves.values())
    ]


def curves(named: Mapping[str, Curve], x_label: str, y_label: str, log_x: bool = False) -> str:
    with _drawing(max(3.4, 0.2 * len(named) + 0.6)) as drawing:
        axes = drawing.figure.subplots()
        lines = _lines(axes, named)
        axes.set(xlabel=x_label, ylabel=y_label, xscale="log" if log_x else "linear")
        if log_x:  # the default labels are mathematics, which is switched off
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")
        elif all(float(x).is_integer() for xs, _ in named.values() for x in xs):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        drawing.figure.legend(
            lines, list(map(_clipped, named)), loc="outside right upper", frameon=False
        )
    return drawing.address


def learning_curves(accuracy: Mapping[str, Curve], loss: Curve) -> str:
    with _drawing() as drawing:
        left, right = drawing.figure.subplots(1, 2)
        drawing.figure.legend(
            _lines(left, accuracy), list(accuracy), loc="outside upper left", ncols=3, frameon=False
        )
        _lines(right, {"loss": loss})
        for axes, label in ((left, "accuracy, %"), (right, "training loss")):
            axes.set(xlabel="round", ylabel=label)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return drawing.address


def client_bars(accuracies: Mapping[str, float]) -> str:
    names = sorted(accuracies, key=accuracies.__getitem__)
    values = [accuracies[name] for name in names]
    with _drawing() as drawing:
        axes = drawing.figure.subplots()
        if len(names) <= _MOST_LABELS:
            axes.bar(range(len(names)), values, color=_BLUE)
        else:
            axes.stairs(values, np.arange(len(names) + 1) - 0.5, fill=True, color=_BLUE)
        axes.axhline(float(np.mean(values)), color="black", ls="--", lw=1)
        axes.set(ylabel="test accuracy, %", ylim=(0, 100), xlim=(-0.7, len(names) - 0.3))
        _name_ticks(axes, names)
    return drawing.address


def split(holdings: Mapping[str, Holding], classes: Sequence[str]) -> str:
    names = list(holdings)[:: -(-len(holdings) // 1000)]  # more columns than pixels would not show
    counts = np.full((len(classes), len(names)), np.nan, np.float32)
    for column, name in enumerate(names):
        counts[list(holdings[name].class_counts), column] = list(
            holdings[name].class_counts.values()
        )
    with _drawing(min(5.5, 2.2 + 0.14 * len(classes))) as drawing:
        axes = drawing.figure.subplots()
        shading = axes.imshow(
            counts, aspect="auto", cmap="viridis_r", vmin=0, interpolation="nearest"
        )
        drawing.figure.colorbar(shading, label="images", pad=0.01)
        _name_ticks(axes, names)
        _name_ticks(axes, classes, vertical=True)
    return drawing.address


def gains(by_row: Mapping[str, Sequence[float]]) -> str:
    with _drawing(1 + 0.38 * len(by_row)) as drawing:
        axes = drawing.figure.subplots()
        for position, values in enumerate(by_row.values()):
            heights = position + np.random.default_rng(0).uniform(-0.25, 0.25, len(values))
            axes.scatter(values, heights, s=9, alpha=0.55, color=_BLUE, linewidths=0)
            axes.vlines(float(np.mean(values)), position - 0.38, position + 0.38, color="black")
        axes.axvline(0, color="grey", lw=1)
        axes.set_yticks(range(len(by_row)), list(map(_clipped, by_row)))
        axes.set(xlabel="points of accuracy over Local", ylim=(len(by_row) - 0.5, -0.5))
    return drawing.address


def violins(histograms: Mapping[str, Sequence[Sequence[float]]], experts: Sequence[str]) -> str:
    """For each set of images, each expert's histogram of weights from -1 to 1."""
    columns = min(4, len(histograms))
    rows = -(-len(histograms) // columns)
    with _drawing(3.0 * rows) as drawing:
        grid = drawing.figure.subplots(rows, columns, sharey=True, squeeze=False)
        for axes, (name, by_expert) in zip(grid.flat, histograms.items(), strict=False):
            for position, counts in enumerate(by_expert):
                smooth = np.convolve(counts, [0.25, 0.5, 0.25], "same")
                width, heights = (
                    0.45 * smooth / smooth.max(),
                    (np.arange(len(counts)) + 0.5) * 2 / len(counts) - 1,
                )
                axes.fill_betweenx(
                    heights, position - width, position + width, color=f"C{position % 10}", lw=0
                )
            axes.set_xticks(
                range(len(by_expert)),
                [_clipped(name, 18) for name in experts[: len(by_expert)]],
                rotation=45,
                ha="right",
            )
            axes.set(title=_clipped(name, 26), ylim=(-1, 1))
        for axes in grid.flat[len(histograms) :]:
            axes.remove()
        grid[0, 0].set_ylabel("normalized weight")
    return drawing.address
