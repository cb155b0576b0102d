"""Knowing a DICOM file, and getting its stored values."""

import io
import re
import threading
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import IO, Any

import numpy as np

from fl_sim.data.decoding.grey_levels import (
    MissingDecoderError,
    NoPixelsError,
    UnreadableImageError,
    check_extent,
)

# A file with no preamble starts with an element of group 2 or 8, and its type or a short length.
_BARE_START = re.compile(
    rb"[\x02\x08]\0[\0-\x20]\0([A-Z]{2}|.\0\0\0)|\0\x08\0[\0-\x20][A-Z]{2}", re.DOTALL
)
_PIXEL_ELEMENTS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_UNDEFINED_LENGTH = 0xFFFFFFFF
_EXTRA = "install fl-sim's extra `dicom`"
_one_at_a_time = threading.Lock()  # so that a crash is known to be that file's


def is_dicom(file: IO[bytes]) -> bool:
    start = file.read(132)
    file.seek(0)
    return start[128:] == b"DICM" or _BARE_START.match(start) is not None


def read_dicom(file: IO[bytes]) -> tuple[Any, np.ndarray]:
    """pydicom's Dataset, and its one frame."""
    try:
        import pydicom
    except ImportError as error:
        raise MissingDecoderError(f"DICOM needs pydicom: {_EXTRA}") from error
    scan, uid = pydicom.dcmread(file, force=True), pydicom.uid
    if not scan.file_meta.get("TransferSyntaxUID"):
        implicit, little_endian = scan.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little_endian else uid.ExplicitVRBigEndian
        scan.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    if not any(name in scan for name in _PIXEL_ELEMENTS):
        if _is_cut_short(scan, file):
            raise UnreadableImageError("this DICOM file is cut short or damaged, and has no pixels")
        raise NoPixelsError("this DICOM file holds no image")
    frames = str(scan.get("NumberOfFrames") or 1)
    if not (scan.get("Columns") and scan.get("Rows") and frames.isdecimal()):
        raise UnreadableImageError("its Rows, Columns or NumberOfFrames is missing or no number")
    check_extent(scan.Columns, scan.Rows, int(frames))
    values = _decompressed(scan, file)
    is_colour = int(scan.get("SamplesPerPixel") or 1) > 1
    check_extent(1, 1, len(values) if values.ndim > 2 + is_colour else 1)  # undeclared frames
    return scan, values


def _is_cut_short(scan: Any, file: IO[bytes]) -> bool:
    """pydicom reads as much as there is, and an image would then pass for a report."""
    if not len(scan):
        return True
    last = scan.get_item(max(scan.keys()), keep_deferred=True)
    if (
        not last.is_raw
        or last.length == _UNDEFINED_LENGTH
        or scan.file_meta.TransferSyntaxUID.is_deflated
    ):
        return "BitsAllocated" in scan or len(scan) == 1
    return bool(last.value_tell + last.length != file.seek(0, io.SEEK_END))


def _decompressed(scan: Any, file: IO[bytes]) -> np.ndarray:
    from pydicom import uid
    from pydicom.pixels import get_decoder, pixel_array

    syntax = scan.file_meta.TransferSyntaxUID
    if not syntax.is_compressed:
        return pixel_array(scan)
    plugins = get_decoder(syntax).available_plugins
    if syntax == uid.JPEGExtended12Bit and scan.BitsStored > 8 and "pylibjpeg" not in plugins:
        raise MissingDecoderError("12-bit JPEG needs: pip install pylibjpeg pylibjpeg-libjpeg")
    if not plugins:
        is_j2k = syntax in uid.JPEG2000TransferSyntaxes
        remedy = "pip install pylibjpeg pylibjpeg-openjpeg" if is_j2k else _EXTRA
        raise MissingDecoderError(f"{syntax.name} needs a decoder: {remedy}")
    if "gdcm" not in plugins:
        return pixel_array(scan)
    for plugin in (one for one in plugins if one != "gdcm"):
        with suppress(RuntimeError):
            return pixel_array(scan, decoding_plugin=plugin)
    file.seek(0)
    return _in_another_process(file.read())


def _in_another_process(content: bytes) -> np.ndarray:
    """GDCM aborts its process on some damaged files."""
    from pydicom.pixels import pixel_array

    try:
        from loky import get_reusable_executor
    except ImportError as error:
        raise MissingDecoderError(f"this compression needs a decoder: {_EXTRA}") from error
    with _one_at_a_time:
        try:
            values: np.ndarray = (
                get_reusable_executor(1).submit(pixel_array, io.BytesIO(content)).result()
            )
        except BrokenProcessPool as error:
            raise UnreadableImageError("its compressed pixels are damaged") from error
    return values
