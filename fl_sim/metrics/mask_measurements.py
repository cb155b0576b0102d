"""The few numbers that are kept of a predicted mask, so that evaluation holds no mask for long."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_PER_CLASS = 4
_PREVIEW_NUMBERS = 256
_PREVIEW_HEADER = 3
_PREVIEW_SIDE = 256


def measure(
    predicted: np.ndarray, true: np.ndarray, classes: int, spacing: Sequence[float] | None = None
) -> np.ndarray:
    """Compare two label maps of one shape, and return one row of `Measurements`."""
    overlap = np.bincount(true[predicted == true], minlength=classes)
    predicted_size = np.bincount(predicted.ravel(), minlength=classes)
    true_size = np.bincount(true.ravel(), minlength=classes)
    distances = np.zeros(classes)
    for label in range(1, classes):
        if predicted_size[label] and true_size[label]:
            distances[label] = hd95(predicted == label, true == label, spacing)
    return np.concatenate([overlap, predicted_size, true_size, distances, _preview(predicted)])


def hd95(one: np.ndarray, other: np.ndarray, spacing: Sequence[float] | None = None) -> float:
    """Take the larger of the two directed 95th percentiles of the distances between boundaries."""
    from scipy.spatial import KDTree  # the server reads these metrics, and needs no SciPy

    first, second = (_boundary(region) * np.array(spacing or 1) for region in (one, other))
    there = KDTree(second).query(first)[0]
    back = KDTree(first).query(second)[0]
    return float(max(np.percentile(there, 95), np.percentile(back, 95)))


def _boundary(region: np.ndarray) -> np.ndarray:
    """List the pixels of a region that share a side with its outside, or with the image's edge."""
    from scipy.ndimage import binary_erosion, find_objects

    (box,) = find_objects(region.view(np.uint8))
    inside = region[box]
    return np.asarray(np.argwhere(inside & ~binary_erosion(inside)) + [side.start for side in box])


def _preview(mask: np.ndarray) -> np.ndarray:
    """Compress a mask into a fixed room, at the highest resolution that fits."""
    room = 4 * (_PREVIEW_NUMBERS - _PREVIEW_HEADER)
    step = -(-max(mask.shape) // _PREVIEW_SIDE)
    while True:
        small = mask[::step, ::step].astype(np.uint8)
        packed = zlib.compress(small.tobytes())
        if len(packed) <= room:
            return np.array([0, *small.shape, *np.frombuffer(packed.ljust(room, b"\0"), "<u4")])
        step *= 2


def row_width(classes: int) -> int:
    return _PER_CLASS * classes + _PREVIEW_NUMBERS


def count_classes(rows: np.ndarray) -> int:
    return int(rows.shape[1] - _PREVIEW_NUMBERS) // _PER_CLASS


@dataclass(frozen=True)
class Measurements:
    """Rows that `measure` made. Each property is shaped (examples, structures)."""

    rows: np.ndarray

    def _part(self, number: int) -> np.ndarray:
        classes = count_classes(self.rows)
        return self.rows[:, number * classes : (number + 1) * classes]

    @property
    def overlap(self) -> np.ndarray:
        return self._part(0)[:, 1:]

    @property
    def predicted(self) -> np.ndarray:
        return self._part(1)[:, 1:]

    @property
    def true(self) -> np.ndarray:
        return self._part(2)[:, 1:]

    @property
    def hd95(self) -> np.ndarray:
        """It is 0 where it is undefined, which is where either mask lacks the structure."""
        return self._part(3)[:, 1:]

    @property
    def pixels(self) -> np.ndarray:
        """The size of each whole image, in a single column."""
        return np.asarray(self._part(2).sum(axis=1, keepdims=True))

    def preview(self, example: int) -> np.ndarray:
        """Return one example's predicted mask, at a resolution that is enough to draw it."""
        _, height, width, *words = self.rows[example, -_PREVIEW_NUMBERS:].astype("<u4")
        pixels = zlib.decompress(np.array(words, "<u4").tobytes())
        return np.frombuffer(pixels, np.uint8).reshape(height, width)
