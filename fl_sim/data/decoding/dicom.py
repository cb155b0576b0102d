"""DICOM's stored values to 8-bit RGB: the modality's transform, then the VOI table or window."""

from dataclasses import replace
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from fl_sim.data.decoding.dicom_files import read_dicom
from fl_sim.data.decoding.grey_levels import (
    Decoded,
    Greys,
    from_deep,
    from_floats,
    scaled,
    through_window,
)


def decode_dicom(file: IO[bytes], greys: Greys) -> Decoded:
    scan, values = read_dicom(file)
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        from pydicom.pixels import apply_color_lut

        colours = apply_color_lut(values, scan)[..., :3]
        # Some writers store an 8-bit palette in 16-bit words.
        entries, first, _ = scan.RedPaletteColorLookupTableDescriptor
        every = (first + np.arange(entries or 2**16)).clip(0, np.iinfo(values.dtype).max)
        is_8_bit = apply_color_lut(every.astype(values.dtype)[None], scan)[..., :3].max() <= 255
        decoded = Decoded(scaled(colours, 0, 255 if is_8_bit else 2**16 - 1))
    elif values.ndim == 2 and (greys.by_the_standard or greys.window):
        decoded = _by_the_standard(values, scan, greys)
    else:
        decoded = _linearly(values, scan, greys.bit_depth)
    inverse = greys.by_the_standard and scan.get("PresentationLUTShape") == "INVERSE"
    if inverse or scan.PhotometricInterpretation == "MONOCHROME1":  # both mean one inversion
        decoded = replace(decoded, image=ImageOps.invert(decoded.image))
    return replace(decoded, patient=str(scan.get("PatientID") or "").strip())


def _by_the_standard(stored: np.ndarray, scan: Any, greys: Greys) -> Decoded:
    from pydicom.pixels import apply_modality_lut

    _lift_functional_groups(scan)
    scan.RescaleSlope = scan.get("RescaleSlope") or 1
    scan.RescaleIntercept = scan.get("RescaleIntercept") or 0
    table = scan.get("ModalityLUTSequence")
    values = apply_modality_lut(stored.astype(np.int64) if table else stored, scan)
    if greys.window:
        return Decoded(through_window(values, *greys.window), windowed=True)
    if (tables := scan.get("VOILUTSequence")) and tables[0].get("LUTData"):
        return Decoded(_through_table(values, scan))
    if window := _own_window(scan):
        return Decoded(_through_function(values, *window, scan.get("VOILUTFunction")))
    if table:
        decoded = Decoded(scaled(values, 0, 2 ** table[0].LUTDescriptor[2] - 1))
    elif stored.dtype.kind == "f":
        decoded = from_floats(values)
    else:
        # A rescale moves the values and their range alike, and so shows only if it turns them over.
        is_deep = scan.BitsStored == 16 and (not scan.PixelRepresentation or greys.bit_depth < 16)
        decoded = _whole_range(stored, scan, greys.bit_depth, is_deep)
        if scan.RescaleSlope < 0:
            decoded = replace(decoded, image=ImageOps.invert(decoded.image))
    return replace(decoded, wants_window=scan.get("Modality") == "CT")


def _lift_functional_groups(scan: Any) -> None:
    """An enhanced image keeps its transforms there, where pydicom's functions do not look."""
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in (scan.get(groups) or [])[:1]:
            for macro in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in (group.get(macro) or [])[:1]:
                    scan.update({element.tag: element for element in item})


def _through_table(values: np.ndarray, scan: Any) -> Image.Image:
    from pydicom.pixels import apply_voi

    table = scan.VOILUTSequence[0]
    entries, first, bits = table.LUTDescriptor
    entries = entries % 2**16 or 2**16
    # Under implicit VR, nothing says that `first` is signed, except that the values can be.
    is_rescaled = not scan.get("ModalityLUTSequence")
    can_be_negative = scan.PixelRepresentation or min(scan.RescaleIntercept, scan.RescaleSlope) < 0
    if first >= 2**15 and is_rescaled and can_be_negative:
        first -= 2**16
    if isinstance(table.LUTData, bytes) and len(table.LUTData) < 2 * entries:
        table.add_new("LUTData", "US", list(table.LUTData))  # of one byte each
    # pydicom indexes the table with a number as wide as its entries, which can wrap around.
    table.add_new("LUTDescriptor", "US", [entries % 2**16, 0, 16])
    within = (np.rint(values.astype(np.float64)) - first).clip(0, entries - 1).astype(np.int64)
    return scaled(apply_voi(within, scan), 0, 2**bits - 1)


def _own_window(scan: Any) -> tuple[float, float] | None:
    """A file may list several, of which the first is its default."""
    if not scan.get("WindowWidth") or scan.get("WindowCenter") in (None, ""):
        return None
    return float(np.ravel(scan.WindowCenter)[0]), float(np.ravel(scan.WindowWidth)[0])


def _through_function(
    values: np.ndarray, centre: float, width: float, function: str | None
) -> Image.Image:
    from pydicom import Dataset
    from pydicom.pixels import apply_windowing

    view = Dataset()  # whose range, and so the result's, is 0 to 255
    view.PhotometricInterpretation, view.BitsStored, view.PixelRepresentation = "MONOCHROME2", 8, 0
    view.WindowCenter, view.WindowWidth = f"{centre:.9g}", f"{width:.9g}"
    view.VOILUTFunction = function or ("LINEAR" if width >= 1 else "LINEAR_EXACT")
    with np.errstate(over="ignore"):
        return scaled(apply_windowing(values, view), 0, 255)


def _whole_range(values: np.ndarray, scan: Any, bit_depth: int, is_deep: bool) -> Decoded:
    """`is_deep` if the file does not say how many of its 16 bits it uses."""
    if is_deep:
        return from_deep(values, bit_depth)
    black = -(2 ** (scan.BitsStored - 1)) if scan.PixelRepresentation else 0
    return Decoded(scaled(values, black, black + 2**scan.BitsStored - 1))


def _linearly(values: np.ndarray, scan: Any, bit_depth: int) -> Decoded:
    """Colour, and grey as release 0.1.0 read it."""
    from pydicom.pixels import apply_modality_lut

    if values.ndim == 2 and (window := _own_window(scan)):
        return Decoded(through_window(apply_modality_lut(values, scan), *window))
    return _whole_range(values, scan, bit_depth, scan.BitsStored == 16 and values.min() >= 0)
