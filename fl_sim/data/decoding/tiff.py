"""Decode TIFF files of more than 8 bits, whose tags say which value is black and which white."""

from typing import IO

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fl_sim.data.decoding.decoded import (
    Decoded,
    MissingDecoderError,
    UnreadableImageError,
    check_size,
)
from fl_sim.data.decoding.grey_levels import (
    IntensityScaling,
    apply_window,
    from_16_bit,
    from_floats,
)

_GREY = (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.MINISWHITE)


def decode_deep_tiff(file: IO[bytes], scaling: IntensityScaling) -> Decoded | None:
    """Decode a grey or RGB TIFF of over 8 bits, or else return None and rewind for Pillow."""
    with tifffile.TiffFile(file, name="image") as tiff:
        page = tiff.pages.first
        bits = int(np.max(page.bitspersample))
        decoded = None
        if bits > 8 and page.photometric in (*_GREY, tifffile.PHOTOMETRIC.RGB):
            decoded = _decode_page(file, page, bits, len(tiff.pages), scaling)
    file.seek(0)
    return decoded


def _decode_page(
    file: IO[bytes], page: tifffile.TiffPage, bits: int, frames: int, scaling: IntensityScaling
) -> Decoded | None:
    check_size(page.imagewidth, page.imagelength, frames)
    depth = min(bits, scaling.bit_depth, _declared_depth(page))
    is_grey = page.photometric in _GREY
    is_plain_16_bit = page.planarconfig == tifffile.PLANARCONFIG.CONTIG and bits == depth == 16
    if not is_grey and is_plain_16_bit and not scaling.window:
        return None  # Pillow takes the high byte, under any compression
    values, is_upright = _read_values(file, page, is_grey)
    if scaling.window:
        decoded = Decoded(apply_window(values, *scaling.window), windowed=True)
    elif values.dtype.kind == "f":
        decoded = from_floats(values)
    else:
        decoded = from_16_bit(values, depth)
    image = decoded.image
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
        image = ImageOps.invert(image)
    if not is_upright:
        image.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
        image = ImageOps.exif_transpose(image)
    # The advice to lower `bit-depth` is for files that do not say how many bits they use.
    peak = decoded.deep_peak if depth == scaling.bit_depth else None
    return Decoded(image, peak, decoded.windowed)


def _declared_depth(page: tifffile.TiffPage) -> int:
    """Read the bit depth from the tag MaxSampleValue, if that is the maximum of a usual depth.

    Some programs store each image's own brightest value there.
    """
    max_value = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    return max_value.bit_length() if max_value in (1023, 4095, 16383) else 16


def _read_values(
    file: IO[bytes], page: tifffile.TiffPage, is_grey: bool
) -> tuple[np.ndarray, bool]:
    """Return the stored values, and whether they have been turned upright."""
    try:
        values = page.asarray()
    except (ValueError, NotImplementedError, ImportError) as error:
        if "imagecodecs" not in str(error):
            raise
        file.seek(0)
        try:  # Pillow has the usual compressions, for grey images
            opened = Image.open(file, formats=["TIFF"]) if is_grey else None
        except UnidentifiedImageError:
            opened = None
        if opened is None:
            raise MissingDecoderError("this kind of TIFF needs: pip install imagecodecs") from error
        return np.asarray(ImageOps.exif_transpose(opened)), True
    if page.axes.startswith("S"):
        values = np.moveaxis(values, 0, -1)
    if values.ndim == 3:  # without any alpha channel
        values = values[..., 0] if is_grey else values[..., :3]
    if values.dtype.kind not in "uif":
        raise UnreadableImageError(f"its values are {values.dtype}, and not real numbers")
    return values, False
