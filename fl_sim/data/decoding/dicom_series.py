"""Sort DICOM files into series, and read a series or a multi-frame file as a volume."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fl_sim.data.decoding.decoded import MissingDecoderError, UnreadableImageError
from fl_sim.data.decoding.dicom_files import is_dicom, read_dataset, read_dicom_frames
from fl_sim.data.decoding.dicom_geometry import (
    AXIAL,
    Plane,
    find_problem,
    frame_value,
    grid_of,
    pixel_spacing,
    read_plane,
    slice_order,
    slice_thickness,
)
from fl_sim.data.decoding.volume import (
    Volume,
    check_affine,
    check_volume_size,
    reraise_as_unreadable,
    to_canonical,
)
from fl_sim.utils import limits

if TYPE_CHECKING:
    from fl_sim.data.sources.listing import ImageFile

_LOCALIZER = re.compile("locali[sz]er|scout", re.IGNORECASE)
_SPARSE = 1.9  # times the thickness, which catches a series without every other slice


@dataclass(frozen=True)
class Series:
    """The files of one volume: a series of slices, or one multi-frame file."""

    uid: str
    """The SeriesInstanceUID, which a localizer or several multi-frame files can share."""
    description: str
    patient: str
    files: tuple["ImageFile", ...]
    """The files in the order of their positions along the slice normal."""
    problem: str = ""
    """The reason why the files are not one regular volume, or "" if they are."""
    is_localizer: bool = False


@dataclass(frozen=True)
class _Header:
    """The little that is kept of a header, since a folder can hold many thousands."""

    file: "ImageFile"
    series_uid: str
    instance_uid: str
    description: str
    patient: str
    modality: str
    is_localizer: bool
    is_inverted: bool
    frames: int
    channels: int
    thickness: float
    planes: list[Plane]
    """One plane for each frame, or only the first frame's if the file is a clip."""
    problem: str


def find_series(files: Sequence["ImageFile"]) -> tuple[list[Series], list["ImageFile"]]:
    """Return the series in the order of their UIDs, and the files that are no part of a volume.

    Only headers are read. A file whose header cannot be read is among the other files.
    """
    headers = []
    for file in files:
        try:
            headers.append(_read_header(file))
        except MissingDecoderError:
            raise
        except UnreadableImageError:
            continue
    groups = defaultdict(list)
    for index, header in enumerate(sorted(headers, key=lambda header: header.instance_uid)):
        multi_frame_index = index if header.frames > 1 else -1
        groups[header.series_uid, header.is_localizer, multi_frame_index].append(header)
    found = [
        _as_series(group)
        for _, group in sorted(groups.items())
        if len(group) > 1 or group[0].frames > 1 or group[0].is_localizer
    ]
    used = {file.location for series in found for file in series.files}
    return found, [file for file in files if file.location not in used]


def _read_header(file: "ImageFile") -> _Header:
    """Read the header of a slice or a multi-frame file, and refuse any other file."""
    with reraise_as_unreadable(f"{file.name}: "), file.open() as opened:
        if not is_dicom(opened):
            raise UnreadableImageError("not a DICOM file")
        scan = read_dataset(opened, stop_before_pixels=True)
        if not all(scan.get(keyword) for keyword in ("Rows", "Columns", "BitsAllocated")):
            raise UnreadableImageError("this DICOM file holds no image")
        frames = max(int(scan.get("NumberOfFrames") or 1), 1)
        planes, problem = _read_planes(scan, frames, file.name)
        description = _text(scan, "SeriesDescription")
        photometric = _text(scan, "PhotometricInterpretation")
        return _Header(
            file=file,
            series_uid=_text(scan, "SeriesInstanceUID"),
            instance_uid=_text(scan, "SOPInstanceUID"),
            description=description,
            patient=_text(scan, "PatientID"),
            modality=_text(scan, "Modality"),
            # Many MRI scanners mark a localizer only in its description.
            is_localizer=bool(_LOCALIZER.search(_text(scan, "ImageType") + description)),
            is_inverted=photometric == "MONOCHROME1",
            frames=frames,
            channels=3 if photometric == "PALETTE COLOR" else int(scan.get("SamplesPerPixel") or 1),
            thickness=slice_thickness(scan),
            planes=planes,
            problem=problem,
        )


def _text(scan: Any, keyword: str) -> str:
    return str(scan.get(keyword) or "").strip()


def _read_planes(scan: Any, frames: int, name: str) -> tuple[list[Plane], str]:
    """Return a file's planes, and the problem if only some of its frames have a position."""
    if frames == 1:
        plane = read_plane(scan, 0, name)
        if plane is None:
            raise UnreadableImageError("it has no position in the patient")
        return [plane], ""
    described = min(frames, len(scan.get("PerFrameFunctionalGroupsSequence") or []))
    read = [read_plane(scan, index, f"frame {index + 1} of {name}") for index in range(described)]
    planes = [plane for plane in read if plane]
    if not planes:  # it is a clip
        spacing = pixel_spacing(scan, 0)
        spacing = spacing if spacing.all() else np.ones(2)
        return [Plane(name, (scan.Columns, scan.Rows), np.zeros(3), AXIAL, spacing)], ""
    if len(planes) < frames:
        return planes, f"only {len(planes):,} of the {frames:,} frames of {name} have a position"
    return planes, ""


def _as_series(headers: list[_Header]) -> Series:
    first = headers[0]
    planes = [plane for header in headers for plane in header.planes]
    order = slice_order(planes)
    problem = first.problem or find_problem([planes[index] for index in order])
    files = (first.file,) if first.frames > 1 else tuple(headers[index].file for index in order)
    return Series(
        first.series_uid, first.description, first.patient, files, problem, first.is_localizer
    )


def read_series(series: Series) -> Volume:
    """Read a series that `find_series` returned. Every failure is an UnreadableImageError."""
    if series.problem:
        raise UnreadableImageError(series.problem)
    headers = [_read_header(file) for file in series.files]
    first = headers[0]
    planes = [plane for header in headers for plane in header.planes]
    order = slice_order(planes)
    slices = sum(header.frames for header in headers)
    grid = grid_of([planes[index] for index in order], slices)
    check_volume_size(grid.shape, first.channels)
    check_affine(grid.affine)
    with reraise_as_unreadable():
        frames = [frame for file in series.files for frame in _read_frames(file)]
        if len(planes) == slices:  # a clip keeps its stored order
            frames = [frames[index] for index in order]
        values = _stack(frames).transpose(2, 1, 0, 3)
    is_ct = (first.modality == "CT" and first.channels == 1) if first.modality else None
    oddities = []
    if len(planes) > 1 and 0 < _SPARSE * first.thickness <= grid.spacing[2]:
        oddities.append("has slices that are much further apart than thick, so some may be missing")
    return Volume(
        to_canonical(values, grid),
        grid,
        is_ct,
        series.patient,
        first.is_inverted,
        tuple(oddities),
        first.modality,
    )


def _read_frames(file: "ImageFile") -> list[tuple[np.ndarray, float, float]]:
    """Return each frame's stored values, with its rescale slope and intercept."""
    with reraise_as_unreadable(f"{file.name}: "), file.open() as opened:
        if file.size > limits.IMAGE_FILE_BYTES:
            raise UnreadableImageError(f"over the limit of {limits.IMAGE_FILE_BYTES:,} bytes")
        scan, stored = read_dicom_frames(opened)
        if scan.PhotometricInterpretation == "PALETTE COLOR" or stored.shape[3] > 1:
            return [(frame, 1.0, 0.0) for frame in _as_rgb(stored, scan)]
        frames = []
        for index, frame in enumerate(stored):
            macro = "PixelValueTransformationSequence"
            slope = frame_value(scan, index, macro, "RescaleSlope") or 1
            intercept = frame_value(scan, index, macro, "RescaleIntercept") or 0
            frames.append((frame, float(slope), float(intercept)))
        return frames


def _as_rgb(stored: np.ndarray, scan: Any) -> np.ndarray:
    """Return colour frames as 8-bit RGB. pydicom has already converted YBR."""
    from pydicom.pixels import apply_color_lut

    colours, bits = stored, scan.BitsStored
    if stored.shape[3] == 1:
        colours = apply_color_lut(stored[..., 0], scan)[..., :3]
        bits = 16 if colours.max() > 255 else 8  # some writers store 8 bits in 16-bit words
    if bits > 8:
        colours = colours >> (bits - 8)
    return colours.astype(np.uint8, copy=False)


def _stack(frames: list[tuple[np.ndarray, float, float]]) -> np.ndarray:
    """Stack frames in real units, as the stored integers if none of them is rescaled."""
    stored = [frame for frame, _, _ in frames]
    is_rescaled = any((slope, intercept) != (1, 0) for _, slope, intercept in frames)
    if stored[0].dtype.kind != "f" and not is_rescaled:
        return np.stack(stored)
    values = np.stack(stored, dtype=np.float32)
    for frame, (_, slope, intercept) in zip(values, frames, strict=True):
        frame *= slope
        frame += intercept
    return values
