"""One image file, as people save them, to 8-bit RGB."""

from dataclasses import replace
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fl_sim.data.decoding.dicom import decode_dicom
from fl_sim.data.decoding.dicom_files import is_dicom
from fl_sim.data.decoding.grey_levels import (
    Decoded,
    Greys,
    UnreadableImageError,
    check_extent,
    from_deep,
    from_floats,
    through_window,
)
from fl_sim.utils import limits

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
IMAGE_SUFFIXES = frozenset(
    (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".dcm", ".dicom")
)


def decode(file: IO[bytes], greys: Greys) -> Decoded:
    try:
        return (decode_dicom if is_dicom(file) else _decode_picture)(file, greys)
    except UnreadableImageError:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"over the limit of {limits.IMAGE_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError("not a PNG, JPEG, TIFF, BMP, WebP or DICOM image") from error
    except Exception as error:  # decoders raise all kinds of errors on damaged files
        raise UnreadableImageError(" ".join(str(error).split()) or type(error).__name__) from error


def _decode_picture(file: IO[bytes], greys: Greys) -> Decoded:
    is_tiff = file.read(4) in _TIFF_STARTS
    file.seek(0)
    if is_tiff:
        from fl_sim.data.decoding.tiff import decode_deep_tiff  # most data needs no tifffile

        if deep := decode_deep_tiff(file, greys):
            return deep
    opened = Image.open(file, formats=_FORMATS)
    # A phone's JPEG carries a preview or a depth map as a second frame.
    check_extent(*opened.size, 1 if opened.format == "MPO" else getattr(opened, "n_frames", 1))
    is_deep_colour = opened.mode.startswith("RGB") and any(
        ";16" in str(t.args) for t in opened.tile
    )
    is_deep_colour &= opened.format in ("PNG", "TIFF")
    if is_deep_colour and greys.bit_depth < 16:
        raise UnreadableImageError(
            "`bit-depth` cannot be applied to a 16-bit colour PNG; convert it to TIFF, or to 8 bits"
        )
    opened.load()
    decoded = to_rgb(ImageOps.exif_transpose(opened), greys)
    if is_deep_colour and opened.format == "TIFF":  # only the high bytes have been read
        return replace(decoded, deep_peak=256 * int(np.asarray(decoded.image).max()) + 255)
    return replace(decoded, is_truncated=is_deep_colour)


def to_rgb(image: Image.Image, greys: Greys) -> Decoded:
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if greys.window:
            return Decoded(through_window(values, *greys.window), windowed=True)
        return from_floats(values) if image.mode == "F" else from_deep(values, greys.bit_depth)
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return Decoded(image.convert("RGB"))


def from_memory(image: object, greys: Greys) -> Decoded:
    """A PIL image, or a uint8 array or tensor with its channels first, last or absent."""
    if isinstance(image, Image.Image):
        return to_rgb(ImageOps.exif_transpose(image), greys)
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8:
        raise UnreadableImageError(
            f"it is {pixels.dtype}; give a PIL image or uint8 pixels, before any normalization"
        )
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[2] not in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UnreadableImageError(f"its shape {pixels.shape} is not that of one 2D image")
    return to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels), greys)
