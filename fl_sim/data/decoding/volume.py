"""A volume in one orientation, the grid of its voxels, and its scaling to 256 grey levels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from fl_sim.data.decoding.decoded import MissingDecoderError, UnreadableImageError
from fl_sim.data.decoding.grey_levels import apply_window, scale_to_rgb
from fl_sim.utils import limits

SOFT_TISSUE_WINDOW = (40.0, 400.0)
_PERCENTILES = (0.5, 99.5)
_MATCH_TOLERANCE = 0.1  # of the smallest spacing, since DICOM rounds its positions


def import_nibabel() -> Any:
    """Return the module nibabel, or say how to install it."""
    try:
        import nibabel
    except ImportError as error:
        raise MissingDecoderError("volumes need nibabel: install fl-sim's extra `nifti`") from error
    return nibabel


@dataclass(frozen=True)
class Grid:
    """The number of a volume's voxels along each axis, and where they lie in the patient."""

    shape: tuple[int, int, int]
    affine: np.ndarray
    """The 4 x 4 matrix from a voxel's indices to RAS millimetres, as in NIfTI."""

    @property
    def spacing(self) -> tuple[float, float, float]:
        """The distance in millimetres between neighbouring voxels, along this grid's own axes."""
        x, y, z = np.linalg.norm(self.affine[:3, :3], axis=0).tolist()
        return x, y, z

    def canonical(self) -> "Grid":
        """Return the same voxels in the closest RAS+ orientation, by flips and transposes."""
        nibabel = import_nibabel()
        orientation = nibabel.io_orientation(self.affine)
        x, y, z = (self.shape[axis] for axis in np.argsort(orientation[:, 0]))
        to_own_indices = nibabel.orientations.inv_ornt_aff(orientation, self.shape)
        return Grid((x, y, z), self.affine @ to_own_indices)

    def matches(self, other: "Grid") -> bool:
        """Tell whether two grids have the same voxels at the same places, in any orientation."""
        first, second = self.canonical(), other.canonical()
        if first.shape != second.shape:
            return False
        # Two affine maps are furthest apart at a corner.
        corners = list(itertools.product(*[(0, size - 1) for size in first.shape], [1]))
        distances = np.linalg.norm((first.affine - second.affine) @ np.transpose(corners), axis=0)
        return bool(distances.max() <= _MATCH_TOLERANCE * min(first.spacing))


@dataclass(frozen=True)
class Volume:
    """A volume's values in the canonical orientation, with what its file says about them."""

    values: np.ndarray
    """The values in real units, shaped (x, y, z, channels), on `grid.canonical()`."""
    grid: Grid
    """The file's own grid, before reorientation."""
    is_ct: bool | None = None
    """Whether DICOM's Modality is CT, or None if the file does not say."""
    patient: str = ""
    """A DICOM file's PatientID."""
    is_inverted: bool = False
    """True for MONOCHROME1, in which the lowest value is white."""
    oddities: tuple[str, ...] = ()
    """The signs in its header that it may be misread, each worded to follow its name."""
    modality: str = ""
    """A DICOM file's Modality."""


def to_canonical(values: np.ndarray, grid: Grid) -> np.ndarray:
    """Return a view in the canonical orientation of values that lie on `grid`."""
    nibabel = import_nibabel()
    return np.asarray(nibabel.apply_orientation(values, nibabel.io_orientation(grid.affine)))


def check_volume_size(shape: Sequence[int], channels: int) -> None:
    """Refuse a volume that has no voxels, too many voxels, or more than three channels."""
    size = " x ".join(map(str, shape))
    if min(*shape, channels) < 1:
        raise UnreadableImageError(f"its header gives it no voxels: {size} x {channels}")
    if channels > 3:
        raise UnreadableImageError(
            f"it has {channels:,} channels or time points; save up to 3 of them as a volume"
        )
    if math.prod(map(int, shape)) * channels > limits.VOLUME_VOXELS:
        size += f" in {channels} channels" if channels > 1 else ""
        raise UnreadableImageError(
            f"{size} is over the limit of {limits.VOLUME_VOXELS:,} voxels; crop or resample it"
        )


def check_affine(affine: np.ndarray) -> None:
    """Refuse an affine that does not give each voxel a place of its own."""
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3], rtol=1e-6) < 3:
        raise UnreadableImageError(
            "its affine is singular or not finite, so its orientation and spacing are unknown"
        )


@contextmanager
def reraise_as_unreadable(prefix: str = "") -> Iterator[None]:
    """Raise every failure as an UnreadableImageError, since decoders raise all kinds of errors."""
    try:
        yield
    except MissingDecoderError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise UnreadableImageError(prefix + cause) from error


def looks_like_ct(values: np.ndarray) -> bool:
    """Tell whether values look like Hounsfield units: air at about -1000, and some tissue."""
    air = int(np.count_nonzero((values >= -1100) & (values <= -800)))
    # Signed MRI, such as a phase map, runs on below air. A scanner's padding lies lower still.
    below_air = int(np.count_nonzero((values >= -1450) & (values <= -1150)))
    return bool(air > max(0.005 * values.size, 4 * below_air) and (values > -200).any())


def grey_levels(
    volume: Volume, window: tuple[float, float] | None, are_ct: Sequence[bool | None] = ()
) -> np.ndarray:
    """Scale each channel to uint8: CT by a window, and anything else by its own percentiles.

    `window` is a centre and a width. It also applies to a channel whose modality is unknown.
    `are_ct` says which channels are CT, and overrides what the volume's file says.
    """
    levels: np.ndarray = np.empty(volume.values.shape, np.uint8)
    for channel in range(levels.shape[3]):
        values = _finite(volume.values[..., channel])
        is_ct = are_ct[channel] if channel < len(are_ct) else None
        if is_ct is None:
            is_ct = volume.is_ct
        if is_ct is None:
            is_ct = window is not None or looks_like_ct(values)
        scale = apply_window if is_ct else scale_to_rgb
        bounds = (window or SOFT_TISSUE_WINDOW) if is_ct else _black_and_white(values)
        for z in range(levels.shape[2]):  # so that only one slice at a time is held as floats
            levels[:, :, z, channel] = np.asarray(scale(values[:, :, z], *bounds).getchannel(0))
    if volume.is_inverted:
        np.subtract(255, levels, out=levels)
    return levels


def _finite(values: np.ndarray) -> np.ndarray:
    """Replace NaN by the lowest finite value, and each infinity by the nearest."""
    is_finite = np.isfinite(values)
    if is_finite.all():
        return values
    finite = values[is_finite] if is_finite.any() else np.zeros(1)
    low, high = finite.min(), finite.max()
    return np.asarray(np.nan_to_num(values, nan=low, neginf=low, posinf=high))


def _black_and_white(values: np.ndarray) -> tuple[float, float]:
    """Return the percentiles to scale between, or the whole range if they are equal."""
    # NumPy interpolates in the values' own type, in which a difference of integers can overflow.
    black, white = np.percentile(values.astype(np.float32), _PERCENTILES, overwrite_input=True)
    if black == white:  # it is nearly empty
        black, white = values.min(), values.max()
    if black == white:
        return float(black), math.inf
    return float(black), float(white)
