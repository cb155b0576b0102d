"""Recognize a DICOM file, and read its stored pixel values."""

import io
import re
import threading
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import IO, Any

import numpy as np

from fl_sim.data.decoding.decoded import (
    MissingDecoderError,
    NoPixelsError,
    UnreadableImageError,
    check_size,
)

# A file with no preamble starts with an element of group 2 or 8, and its type or a short length.
_START_WITHOUT_PREAMBLE = re.compile(
    rb"[\x02\x08]\0[\0-\x20]\0([A-Z]{2}|.\0\0\0)|\0\x08\0[\0-\x20][A-Z]{2}", re.DOTALL
)
_PIXEL_ELEMENTS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_UNDEFINED_LENGTH = 0xFFFFFFFF
_INSTALL_EXTRA = "install fl-sim's extra `dicom`"
_gdcm_lock = threading.Lock()  # one file at a time, so that a crash is known to be that file's


def is_dicom(file: IO[bytes]) -> bool:
    start = file.read(132)
    file.seek(0)
    return start[128:] == b"DICM" or _START_WITHOUT_PREAMBLE.match(start) is not None


def read_dicom(file: IO[bytes]) -> tuple[Any, np.ndarray]:
    """Return pydicom's Dataset, and the stored values of its one frame."""
    scan, frames = _read_image(file)
    check_size(scan.Columns, scan.Rows, frames)
    values = _read_pixels(scan, file)
    frame_ndim = 3 if int(scan.get("SamplesPerPixel") or 1) > 1 else 2
    if values.ndim > frame_ndim:  # it has frames that it did not declare
        check_size(1, 1, len(values))
    return scan, values


def read_dicom_frames(file: IO[bytes]) -> tuple[Any, np.ndarray]:
    """Return pydicom's Dataset, and its stored values as (frames, rows, columns, samples).

    The caller checks the size of all frames together, from the header.
    """
    # A read from disk allocates the length that an element claims. One from memory does not.
    file = io.BytesIO(file.read())
    scan, frames = _read_image(file)
    check_size(scan.Columns, scan.Rows, 1)
    if scan.file_meta.TransferSyntaxUID.is_compressed:
        _check_fragments(scan, frames)
    values = _read_pixels(scan, file)
    values = values.reshape(-1, scan.Rows, scan.Columns, int(scan.get("SamplesPerPixel") or 1))
    if len(values) != frames:
        raise UnreadableImageError(f"it has {len(values)} frames, but its header says {frames}")
    return scan, values


def read_dataset(file: IO[bytes], stop_before_pixels: bool = False) -> Any:
    """Return pydicom's Dataset, without decoding any pixels."""
    try:
        import pydicom
    except ImportError as error:
        raise MissingDecoderError(f"DICOM needs pydicom: {_INSTALL_EXTRA}") from error
    return pydicom.dcmread(file, force=True, stop_before_pixels=stop_before_pixels)


def _read_image(file: IO[bytes]) -> tuple[Any, int]:
    """Return the Dataset of a file that has pixels, and the number of frames that it declares."""
    scan = read_dataset(file)
    if not scan.file_meta.get("TransferSyntaxUID"):
        scan.file_meta.TransferSyntaxUID = _infer_transfer_syntax(scan)
    if not any(name in scan for name in _PIXEL_ELEMENTS):
        if _is_truncated(scan, file):
            raise UnreadableImageError("this DICOM file is cut short or damaged, and has no pixels")
        raise NoPixelsError("this DICOM file holds no image")
    frames = str(scan.get("NumberOfFrames") or 1)
    if not (scan.get("Columns") and scan.get("Rows") and frames.isdecimal()):
        raise UnreadableImageError("its Rows, Columns or NumberOfFrames is missing or no number")
    return scan, int(frames)


def _check_fragments(scan: Any, frames: int) -> None:
    """Refuse missing compressed frames, since pydicom allocates them all before it decodes one."""
    from pydicom.encaps import parse_fragments
    from pydicom.uid import MPEGTransferSyntaxes

    syntax = scan.file_meta.TransferSyntaxUID
    if syntax in MPEGTransferSyntaxes:
        raise UnreadableImageError(f"{syntax.name} is video; export the clip as JPEG frames")
    fragments = parse_fragments(scan.PixelData)[0] - 1  # the first item is a table of offsets
    if fragments < frames:
        raise UnreadableImageError(f"it is cut short: its header says {frames:,} frames")


def _infer_transfer_syntax(scan: Any) -> Any:
    from pydicom import uid

    is_implicit, is_little_endian = scan.original_encoding
    if is_implicit:
        return uid.ImplicitVRLittleEndian
    return uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian


def _is_truncated(scan: Any, file: IO[bytes]) -> bool:
    """Tell a truncated image from a file that holds none, since pydicom reads both silently."""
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


def _read_pixels(scan: Any, file: IO[bytes]) -> np.ndarray:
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
        remedy = "pip install pylibjpeg pylibjpeg-openjpeg" if is_j2k else _INSTALL_EXTRA
        raise MissingDecoderError(f"{syntax.name} needs a decoder: {remedy}")
    if "gdcm" not in plugins:
        return pixel_array(scan)
    for plugin in plugins:
        if plugin != "gdcm":
            with suppress(RuntimeError):
                return pixel_array(scan, decoding_plugin=plugin)
    file.seek(0)
    return _decode_in_subprocess(file.read())


def _decode_in_subprocess(content: bytes) -> np.ndarray:
    """Decode in another process, because GDCM aborts its own on some damaged files."""
    from pydicom.pixels import pixel_array

    try:
        from loky import get_reusable_executor
    except ImportError as error:
        raise MissingDecoderError(f"this compression needs a decoder: {_INSTALL_EXTRA}") from error
    with _gdcm_lock:
        try:
            future = get_reusable_executor(1).submit(pixel_array, io.BytesIO(content))
            values: np.ndarray = future.result()
        except BrokenProcessPool as error:
            raise UnreadableImageError("its compressed pixels are damaged") from error
    return values
