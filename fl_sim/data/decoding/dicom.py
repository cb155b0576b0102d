"""Turn DICOM's stored values into 8-bit RGB: the modality LUT, and then the VOI LUT or window."""

from dataclasses import replace
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from fl_sim.data.decoding.decoded import Decoded
from fl_sim.data.decoding.dicom_files import read_dicom
from fl_sim.data.decoding.grey_levels import (
    IntensityScaling,
    apply_window,
    from_16_bit,
    from_floats,
    scale_to_rgb,
)


def decode_dicom(file: IO[bytes], scaling: IntensityScaling) -> Decoded:
    scan, values = read_dicom(file)
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        decoded = _decode_palette(values, scan)
    elif values.ndim == 2 and (scaling.standard_dicom or scaling.window):
        decoded = _decode_standard(values, scan, scaling)
    else:
        decoded = _decode_linear(values, scan, scaling.bit_depth)
    is_inverse = scaling.standard_dicom and scan.get("PresentationLUTShape") == "INVERSE"
    if is_inverse or scan.PhotometricInterpretation == "MONOCHROME1":  # both mean one inversion
        decoded = replace(decoded, image=ImageOps.invert(decoded.image))
    return replace(decoded, patient=str(scan.get("PatientID") or "").strip())


def _decode_palette(values: np.ndarray, scan: Any) -> Decoded:
    from pydicom.pixels import apply_color_lut

    colours = apply_color_lut(values, scan)[..., :3]
    # Some writers store an 8-bit palette in 16-bit words.
    entries, first, _ = scan.RedPaletteColorLookupTableDescriptor
    indices = (first + np.arange(entries or 2**16)).clip(0, np.iinfo(values.dtype).max)
    palette = apply_color_lut(indices.astype(values.dtype)[None], scan)[..., :3]
    white = 255 if palette.max() <= 255 else 2**16 - 1
    return Decoded(scale_to_rgb(colours, 0, white))


def _decode_standard(stored: np.ndarray, scan: Any, scaling: IntensityScaling) -> Decoded:
    """Decode a grey image by the DICOM standard. The setting `window` overrides the file's own."""
    from pydicom.pixels import apply_modality_lut

    _lift_functional_groups(scan)
    scan.RescaleSlope = scan.get("RescaleSlope") or 1
    scan.RescaleIntercept = scan.get("RescaleIntercept") or 0
    modality_luts = scan.get("ModalityLUTSequence")
    values = apply_modality_lut(stored.astype(np.int64) if modality_luts else stored, scan)
    if scaling.window:
        return Decoded(apply_window(values, *scaling.window), windowed=True)
    voi_luts = scan.get("VOILUTSequence")
    if voi_luts and voi_luts[0].get("LUTData"):
        return Decoded(_apply_voi_lut(values, scan))
    window = _default_window(scan)
    if window:
        return Decoded(_apply_voi_function(values, *window, scan.get("VOILUTFunction")))
    if modality_luts:
        bits = modality_luts[0].LUTDescriptor[2]
        decoded = Decoded(scale_to_rgb(values, 0, 2**bits - 1))
    elif stored.dtype.kind == "f":
        decoded = from_floats(values)
    else:
        # A rescale moves the values and their range alike, so only a negative slope shows.
        is_depth_unknown = scan.BitsStored == 16 and (
            not scan.PixelRepresentation or scaling.bit_depth < 16
        )
        decoded = _scale_full_range(stored, scan, scaling.bit_depth, is_depth_unknown)
        if scan.RescaleSlope < 0:
            decoded = replace(decoded, image=ImageOps.invert(decoded.image))
    return replace(decoded, needs_window=scan.get("Modality") == "CT")


def _lift_functional_groups(scan: Any) -> None:
    """Copy an enhanced image's transforms to the top level, which is where pydicom looks."""
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in (scan.get(groups) or [])[:1]:
            for macro in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in (group.get(macro) or [])[:1]:
                    scan.update({element.tag: element for element in item})


def _apply_voi_lut(values: np.ndarray, scan: Any) -> Image.Image:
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
    indices = (np.rint(values.astype(np.float64)) - first).clip(0, entries - 1).astype(np.int64)
    return scale_to_rgb(apply_voi(indices, scan), 0, 2**bits - 1)


def _default_window(scan: Any) -> tuple[float, float] | None:
    """Return the centre and width of the first window that the file lists, if it has any."""
    if not scan.get("WindowWidth") or scan.get("WindowCenter") in (None, ""):
        return None
    return float(np.ravel(scan.WindowCenter)[0]), float(np.ravel(scan.WindowWidth)[0])


def _apply_voi_function(
    values: np.ndarray, centre: float, width: float, function: str | None
) -> Image.Image:
    from pydicom import Dataset
    from pydicom.pixels import apply_windowing

    parameters = Dataset()  # of 8 unsigned bits, so that the result runs from 0 to 255
    parameters.PhotometricInterpretation = "MONOCHROME2"
    parameters.BitsStored = 8
    parameters.PixelRepresentation = 0
    parameters.WindowCenter = f"{centre:.9g}"
    parameters.WindowWidth = f"{width:.9g}"
    parameters.VOILUTFunction = function or ("LINEAR" if width >= 1 else "LINEAR_EXACT")
    with np.errstate(over="ignore"):
        return scale_to_rgb(apply_windowing(values, parameters), 0, 255)


def _scale_full_range(
    values: np.ndarray, scan: Any, bit_depth: int, is_depth_unknown: bool
) -> Decoded:
    """Scale the stored range, or `bit_depth` bits if the file does not say how many it uses."""
    if is_depth_unknown:
        return from_16_bit(values, bit_depth)
    black = -(2 ** (scan.BitsStored - 1)) if scan.PixelRepresentation else 0
    return Decoded(scale_to_rgb(values, black, black + 2**scan.BitsStored - 1))


def _decode_linear(values: np.ndarray, scan: Any, bit_depth: int) -> Decoded:
    """Decode a colour image, or a grey one as release 0.1.0 did."""
    from pydicom.pixels import apply_modality_lut

    window = _default_window(scan) if values.ndim == 2 else None
    if window:
        return Decoded(apply_window(apply_modality_lut(values, scan), *window))
    is_depth_unknown = scan.BitsStored == 16 and values.min() >= 0
    return _scale_full_range(values, scan, bit_depth, is_depth_unknown)
