"""Read a NIfTI file as a volume, and write labels as NIfTI on a volume's own grid."""

import gzip
import logging
import math
from collections.abc import Iterator
from typing import IO, Any, cast

import numpy as np

from fl_sim.data.decoding.decoded import UnreadableImageError
from fl_sim.data.decoding.volume import (
    Grid,
    Volume,
    check_affine,
    check_volume_size,
    import_nibabel,
    reraise_as_unreadable,
    to_canonical,
)

_GZIP_START = b"\x1f\x8b"
_MILLIMETRES_IN_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for the metre and the micron
_CUT_SHORT = "it is cut short, and holds fewer voxels than its header says"
# nibabel prints each fault of a header, besides repairing it or raising an error.
_SILENT_LOGGER = logging.Logger(__name__, logging.CRITICAL + 1)


def is_nifti_name(name: str) -> bool:
    return name.lower().endswith((".nii", ".nii.gz"))


def read_nifti(file: IO[bytes]) -> Volume:
    """Read NIfTI-1 or NIfTI-2, gzipped or not. Every failure is an UnreadableImageError."""
    with reraise_as_unreadable():
        is_gzipped = file.read(2) == _GZIP_START
        file.seek(0)
        stream = cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb")) if is_gzipped else file
        try:
            header = _read_header(stream)
            grid, channels = _grid_and_channels(header)
            values = _read_values(stream, header, (*grid.shape, channels))
        except EOFError as error:
            raise UnreadableImageError(_CUT_SHORT) from error
        return Volume(to_canonical(values, grid), grid, oddities=tuple(_oddities(header)))


def _read_header(stream: IO[bytes]) -> Any:
    """Read the header without its extensions, which can claim any size."""
    nibabel = import_nibabel()
    start = stream.read(nibabel.Nifti2Header.sizeof_hdr)
    for header_class in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if header_class.may_contain_header(start):
            header = header_class(start[: header_class.sizeof_hdr], check=False)
            header.check_fix(logger=_SILENT_LOGGER)
            if header["magic"] == header.single_magic:
                return header
    raise UnreadableImageError("not a NIfTI volume in one file, such as .nii or .nii.gz")


def _grid_and_channels(header: Any) -> tuple[Grid, int]:
    shape: tuple[int, ...] = (*header.get_data_shape(), 1, 1, 1)
    x, y, z, *further_axes = shape
    if sum(size != 1 for size in further_axes) > 1:
        raise UnreadableImageError("it has more than four axes; save it as a 3D or 4D volume")
    channels = math.prod(further_axes)
    check_volume_size((x, y, z), channels)
    affine = header.get_best_affine()
    affine[:3] *= _MILLIMETRES_IN_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)
    check_affine(affine)
    return Grid((x, y, z), affine), channels


def _oddities(header: Any) -> Iterator[str]:
    codes = header["qform_code"], header["sform_code"]
    if not any(codes):
        yield "has no orientation in its header, so it may be mirrored or turned"
    axis_codes = import_nibabel().aff2axcodes
    if all(codes) and axis_codes(header.get_qform()) != axis_codes(header.get_sform()):
        yield "has a qform and an sform with different orientations, and the sform is used"
    # Many writers name a unit of time for any file, but they leave its step at 0 or 1.
    has_time = header["xyzt_units"] // 8 and header["pixdim"][4] not in (0, 1)
    if has_time and header["dim"][0] > 3 and header["dim"][4] > 1:
        yield "has time points, which are read as channels"


def _read_values(stream: IO[bytes], header: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return the values in real units, as the stored integers if they are not scaled."""
    dtype = header.get_data_dtype()
    if dtype.kind not in "uif":
        kind = header.get_value_label("datatype")
        raise UnreadableImageError(f"its values are {kind}, and not real numbers")
    offset = max(header.get_data_offset(), header.single_vox_offset)
    # Seeking spends no memory. Reading past the last byte makes gzip verify its checksum.
    stream.seek(offset + math.prod(shape) * dtype.itemsize - 1)
    if not stream.read(2):
        raise UnreadableImageError(_CUT_SHORT)
    read_array = import_nibabel().volumeutils.array_from_file
    stored: np.ndarray = read_array(shape, dtype, stream, offset, mmap=False)
    slope, intercept = header.get_slope_inter()
    is_scaled = (slope, intercept) not in ((None, None), (1, 0))
    if dtype.kind != "f" and not is_scaled:
        return stored.astype(dtype.newbyteorder("="), copy=False)
    values = stored.astype(np.float32, copy=False)
    if is_scaled:
        values *= slope
        values += intercept
    return values


def labels_as_nifti(labels: np.ndarray, grid: Grid) -> bytes:
    """Return a .nii.gz file on `grid`, given uint8 labels in the canonical orientation."""
    if labels.shape != grid.canonical().shape:
        raise ValueError(f"labels of shape {labels.shape} do not fit {grid.canonical().shape}")
    nibabel = import_nibabel()
    canonical = nibabel.orientations.axcodes2ornt("RAS")
    to_own = nibabel.orientations.ornt_transform(canonical, nibabel.io_orientation(grid.affine))
    # NIfTI-1, which more programs read, stores each size in 16 bits.
    image_class = nibabel.Nifti1Image if max(grid.shape) < 2**15 else nibabel.Nifti2Image
    image = image_class(nibabel.apply_orientation(labels, to_own), grid.affine)
    image.set_qform(grid.affine, "scanner")
    image.set_sform(grid.affine, "scanner")
    image.header.set_xyzt_units("mm")
    return gzip.compress(image.to_bytes(), compresslevel=6, mtime=0)
