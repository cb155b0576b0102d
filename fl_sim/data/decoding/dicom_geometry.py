"""Where DICOM's slices lie in the patient, and whether they make one regular grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fl_sim.data.decoding.volume import Grid

AXIAL = np.array([[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]])
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_SAME_POSITION = 0.005  # mm
_GAP = 1.5  # times the usual distance between slices
_UNEVENNESS = 0.2  # of the distance between slices, since some scanners round to 0.1 mm


@dataclass(frozen=True)
class Plane:
    """The size of one slice, and its place in DICOM's LPS millimetres."""

    name: str
    """The name of its file, with the frame's number if the file has several."""
    size: tuple[int, int]
    """The numbers of its columns and its rows."""
    position: np.ndarray
    directions: np.ndarray
    """The unit vectors along a row and down a column, shaped (2, 3)."""
    spacing: np.ndarray
    """The distances between its columns and between its rows, or zeros if they are not given."""

    @property
    def normal(self) -> np.ndarray:
        return np.cross(*self.directions)


def frame_value(scan: Any, frame: int, macro: str, keyword: str) -> Any:
    """Look a tag up in a frame's functional group, then in the shared one, then in the file."""
    own = scan.get("PerFrameFunctionalGroupsSequence") or []
    groups = [own[frame]] if frame < len(own) else []
    groups += scan.get("SharedFunctionalGroupsSequence") or []
    items = [item for group in groups for item in group.get(macro) or []]
    values = (item.get(keyword) for item in (*items, scan))
    return next((value for value in values if value not in (None, "")), None)


def pixel_spacing(scan: Any, frame: int) -> np.ndarray:
    """Return the distances between columns and between rows. DICOM lists them the other way."""
    spacing = _numbers(frame_value(scan, frame, "PixelMeasuresSequence", "PixelSpacing"), 2)
    return np.zeros(2) if spacing is None or spacing.min() <= 0 else spacing[::-1]


def slice_thickness(scan: Any) -> float:
    """Return the first frame's thickness in millimetres, or 0 if it is not given."""
    thickness = _numbers([frame_value(scan, 0, "PixelMeasuresSequence", "SliceThickness")], 1)
    return 0 if thickness is None else float(thickness[0])


def read_plane(scan: Any, frame: int, name: str) -> Plane | None:
    """Return a frame's plane, or None if its position or its orientation is not given."""
    position = frame_value(scan, frame, "PlanePositionSequence", "ImagePositionPatient")
    position = _numbers(position, 3)
    directions = frame_value(scan, frame, "PlaneOrientationSequence", "ImageOrientationPatient")
    directions = _numbers(directions, 6)
    if position is None or directions is None or not directions.any():
        return None
    size = (int(scan.Columns), int(scan.Rows))
    return Plane(name, size, position, directions.reshape(2, 3), pixel_spacing(scan, frame))


def _numbers(value: Any, count: int) -> np.ndarray | None:
    try:
        numbers = np.array(value, np.float64)
    except (TypeError, ValueError):
        return None
    return numbers if numbers.shape == (count,) and np.isfinite(numbers).all() else None


def slice_order(planes: Sequence[Plane]) -> list[int]:
    """Return the planes' indices in the order of their positions along the slice normal."""
    heights = np.array([plane.position for plane in planes]) @ planes[0].normal
    return [int(index) for index in np.argsort(heights, kind="stable")]


def find_problem(planes: Sequence[Plane]) -> str:
    """Return the reason why ordered planes are not one regular grid, or "" if they are."""
    first = planes[0]
    for plane in planes:
        if not np.allclose(plane.directions, first.directions, atol=0.001):
            return f"{first.name} and {plane.name} have different orientations"
        if plane.size != first.size:
            return f"{first.name} and {plane.name} have different sizes"
        if not plane.spacing.all():
            return f"{plane.name} has no PixelSpacing"
        if not np.allclose(plane.spacing, first.spacing, rtol=0.001):
            return f"{first.name} and {plane.name} have different pixel sizes"
    return _find_position_problem(planes) if len(planes) > 1 else ""


def _find_position_problem(planes: Sequence[Plane]) -> str:
    positions = np.array([plane.position for plane in planes])
    steps = np.diff(positions @ planes[0].normal)
    if steps.min() < _SAME_POSITION:
        before, after = planes[steps.argmin()], planes[steps.argmin() + 1]
        return (
            f"{before.name} and {after.name} have a duplicate position; "
            "keep one copy, echo or time point of each slice"
        )
    usual = np.quantile(steps, 0.5, method="lower")
    if steps.max() > _GAP * usual:
        before, after = planes[steps.argmax()], planes[steps.argmax() + 1]
        return (
            f"there is a gap of {steps.max():.4g} mm between {before.name} and {after.name}, "
            f"where slices are {usual:.4g} mm apart; export the whole series again"
        )
    evenly_spaced = np.linspace(positions[0], positions[-1], len(planes))
    errors = np.linalg.norm(positions - evenly_spaced, axis=1)
    if errors.max() > _UNEVENNESS * usual:
        return (
            f"its slices are unevenly spaced, and {planes[errors.argmax()].name} is "
            f"{errors.max():.4g} mm out of place; resample the series to NIfTI"
        )
    return ""


def grid_of(planes: Sequence[Plane], slices: int) -> Grid:
    """Return the grid of (columns, rows, slices). Given one plane, the slices are 1 mm apart."""
    first, last = planes[0], planes[-1]
    affine = np.eye(4)
    affine[:3, :2] = first.directions.T * first.spacing
    # Under a tilted gantry, the step from slice to slice is not along the normal.
    step = (last.position - first.position) / (slices - 1) if len(planes) > 1 else first.normal
    affine[:3, 2] = step
    affine[:3, 3] = first.position
    return Grid((*first.size, slices), _LPS_TO_RAS @ affine)
