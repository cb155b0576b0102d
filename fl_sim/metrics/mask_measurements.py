"""The few numbers that are kept of a predicted mask, so that evaluation holds no mask for long."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_PER_CLASS = 4
_UNDEFINED = -1.0
_PREVIEW_NUMBERS = 256
_PREVIEW_HEADER = 3
_PREVIEW_SIDE = 256


def measure(
    predicted: Sequence[np.ndarray],
    true: Sequence[np.ndarray],
    classes: int,
    spacing: Sequence[float] | None = None,
) -> np.ndarray:
    """Compare the label maps of one example's images, and return one row of `Measurements`.

    With a `spacing`, they are a volume's slices, and distances are in three dimensions.
    """
    pairs = list(zip(predicted, true, strict=True))
    counts = np.array([_count(*pair, classes) for pair in pairs])
    totals = counts.sum(axis=0)
    if spacing:
        pairs = [(np.stack(predicted), np.stack(true))]
    distances = np.full(classes, _UNDEFINED)
    for label in range(1, classes):
        regions = ((ours == label, theirs == label) for ours, theirs in pairs)
        if totals[1:, label].all():
            found = [hd95(*both, spacing) for both in regions if both[0].any() and both[1].any()]
            distances[label] = np.mean(found) if found else _UNDEFINED
    _, predicted_areas, true_areas = counts[..., 1:].sum(axis=2).T
    shown = int(np.argmax(true_areas if true_areas.any() else predicted_areas))
    return np.concatenate([*totals, distances, [shown], _preview(predicted[shown])])


def _count(predicted: np.ndarray, true: np.ndarray, classes: int) -> list[np.ndarray]:
    """Count each class's pixels in both maps at once, in the predicted one and in the true one."""
    parts = true[predicted == true], predicted.ravel(), true.ravel()
    return [np.bincount(part, minlength=classes) for part in parts]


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
            return np.array([*small.shape, *np.frombuffer(packed.ljust(room, b"\0"), "<u4")])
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
        """It is negative where it is undefined, which is where either mask lacks the structure."""
        return self._part(3)[:, 1:]

    @property
    def pixels(self) -> np.ndarray:
        """The size of each whole image, in a single column."""
        return np.asarray(self._part(2).sum(axis=1, keepdims=True))

    def preview(self, example: int) -> tuple[int, np.ndarray]:
        """Return an example's most telling image, and its predicted mask at a low resolution."""
        image, height, width, *words = self.rows[example, -_PREVIEW_NUMBERS:].astype("<u4")
        pixels = zlib.decompress(np.array(words, "<u4").tobytes())
        return int(image), np.frombuffer(pixels, np.uint8).reshape(height, width)
