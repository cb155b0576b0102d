"""Cutting a volume into upright slices, choosing among them, and stacking them again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fl_sim.settings.fields import Settings
from fl_sim.settings.values import AXES

_DARK = 25  # a grey level that background noise seldom exceeds
_EMPTY_SHARE = 0.01  # of the fullest slice's bright pixels
_EQUAL_SPACING = 1.05


@dataclass(frozen=True)
class Slicing:
    """The settings `slices` and `axes`. With neither, it takes every slice along one axis."""

    count: int | None = None
    axes: tuple[int, ...] = ()

    @classmethod
    def of(cls, settings: Settings) -> Self:
        count = settings.slices if isinstance(settings.slices, int) else None
        return cls(count, tuple(map(AXES.index, settings.axes)))

    def axes_for(self, spacing: Sequence[float]) -> tuple[int, ...]:
        """By default, take the plane of acquisition, which is the one whose pixels are square."""
        if self.axes:
            return self.axes
        for axis in (2, 1, 0):
            in_plane = np.delete(spacing, axis)
            if in_plane.max() < _EQUAL_SPACING * in_plane.min():
                return (axis,)
        return (int(np.argmax(spacing)),)

    def cut(self, levels: np.ndarray, spacing: Sequence[float]) -> dict[str, np.ndarray]:
        """Cut grey levels shaped (x, y, z, channels) into slices, named by plane and number."""
        chosen = {}
        for axis in self.axes_for(spacing):
            slices = slices_along(levels, axis)
            for number in _spread(slices, self.count) if self.count else range(len(slices)):
                chosen[f"{AXES[axis]} {number}"] = slices[number]
        return chosen


def slices_along(values: np.ndarray, axis: int) -> np.ndarray:
    """View a RAS+ volume as slices, in which the head, or else the front, is at the top."""
    return np.rot90(np.moveaxis(values, axis, 0), axes=(1, 2))


def stacked(slices: np.ndarray, axis: int) -> np.ndarray:
    """Undo `slices_along`."""
    return np.moveaxis(np.rot90(slices, -1, axes=(1, 2)), 0, axis)


def spacing_of_slices(spacing: Sequence[float], axis: int) -> tuple[float, float, float]:
    """Give the distances between those slices, between their rows, and between their columns."""
    columns, rows = (spacing[other] for other in range(3) if other != axis)
    return spacing[axis], rows, columns


def _spread(slices: np.ndarray, count: int) -> np.ndarray:
    """Divide the part that is not empty into equal spans, and take the middle slice of each."""
    bright = np.array([np.count_nonzero(one > _DARK) for one in slices])
    filled = np.flatnonzero(bright >= _EMPTY_SHARE * bright.max())
    span = filled[-1] - filled[0] + 1
    return np.unique(filled[0] + (2 * np.arange(count) + 1) * span // (2 * count))
