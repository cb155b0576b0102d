"""Figures in one style, saved as PNG for a page, and as PDF and SVG for a paper."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import get_registered_canvas_class
from matplotlib.figure import Figure

from fl_sim.reports.page import Picture
from fl_sim.utils.forking import in_background
from fl_sim.utils.terminal import printable

MAX_LABELS = 64
BLUE = "#2f6db5"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a name with two dollar signs is still a name
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "svg.hashsalt": "fl-sim",
}
# Without dates, so that the same run gives the same files.
_METADATA: dict[str, dict[str, None]] = {
    "png": {"Software": None},
    "pdf": {"CreationDate": None},
    "svg": {"Date": None},
}
_WIDTH = 9.5
_LONGEST_LABEL = 44
_MAX_COUNTED = 20, 24  # rows and columns in which a count is still legible


@contextmanager
def drawing(height: float = 3.4, width: float = _WIDTH) -> Iterator[tuple[Figure, Picture]]:
    """Yield a figure to draw on, and the picture that holds its files once the block ends."""
    figure = Figure((width, height), dpi=120, layout="constrained")
    picture = Picture()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the tables still show such names
        yield figure, picture
        for suffix in _METADATA:  # imported here once, and not in each forked process
            get_registered_canvas_class(suffix)
        picture.files = in_background(partial(_files, figure))


def _files(figure: Figure) -> dict[str, bytes]:
    files = {}
    for suffix, metadata in _METADATA.items():
        file = io.BytesIO()
        figure.savefig(file, format=suffix, metadata=metadata)
        figure.set_layout_engine(None)  # laying out takes longer than drawing
        files[suffix] = file.getvalue()
    return files


def clipped(name: str, most: int = _LONGEST_LABEL) -> str:
    """Shorten a long name by leaving out its middle."""
    name = printable(name).replace("\n", " ")  # XML has no place for control characters
    return name if len(name) <= most else f"{name[: most // 2 - 1]}…{name[-most // 2 :]}"


def name_ticks(axes: Axes, names: Sequence[str], vertical: bool = False) -> None:
    """Label an axis with names, skipping some if there are too many to read."""
    room = MAX_LABELS // 2 if vertical else MAX_LABELS
    step = math.ceil(len(names) / room)
    positions = range(0, len(names), step)
    labels = [clipped(name, 22) for name in names[::step]]
    if vertical:
        axes.set_yticks(positions, labels, fontsize=7 if len(labels) > 12 else 9)
    else:
        crowded = len(labels) * max(map(len, labels)) > 90
        axes.set_xticks(
            positions, labels, rotation=90 if crowded else 0, fontsize=7 if crowded else 9
        )


def print_counts(axes: Axes, counts: np.ndarray, dark: np.ndarray, zeros: bool = False) -> None:
    """Write the counts in the cells of a heatmap, if the cells are large enough."""
    if all(np.less_equal(counts.shape, _MAX_COUNTED)):
        for row, column in np.argwhere(counts >= 0 if zeros else counts > 0).tolist():
            axes.text(
                column,
                row,
                f"{counts[row, column]:.0f}",
                color="white" if dark[row, column] else "black",
                size=7 if max(counts.shape) > 12 else 9,
                ha="center",
                va="center",
                in_layout=False,
            )
