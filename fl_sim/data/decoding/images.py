"""Decode one image, from a file in any supported format or from memory, to 8-bit RGB."""

from dataclasses import replace
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fl_sim.data.decoding.decoded import Decoded, UnreadableImageError, check_size
from fl_sim.data.decoding.dicom import decode_dicom
from fl_sim.data.decoding.dicom_files import is_dicom
from fl_sim.data.decoding.grey_levels import (
    IntensityScaling,
    apply_window,
    from_16_bit,
    from_floats,
)
from fl_sim.utils import limits

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
IMAGE_SUFFIXES = frozenset(
    (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".dcm", ".dicom")
)


def decode(file: IO[bytes], scaling: IntensityScaling) -> Decoded:
    """Decode a file by its content. Every failure is raised as an UnreadableImageError."""
    try:
        if is_dicom(file):
            return decode_dicom(file, scaling)
        return _decode_picture(file, scaling)
    except UnreadableImageError:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"over the limit of {limits.IMAGE_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError("not a PNG, JPEG, TIFF, BMP, WebP or DICOM image") from error
    except Exception as error:  # decoders raise all kinds of errors on damaged files
        raise UnreadableImageError(" ".join(str(error).split()) or type(error).__name__) from error


def _decode_picture(file: IO[bytes], scaling: IntensityScaling) -> Decoded:
    is_tiff = file.read(4) in _TIFF_STARTS
    file.seek(0)
    if is_tiff:
        from fl_sim.data.decoding.tiff import decode_deep_tiff  # most data needs no tifffile

        decoded = decode_deep_tiff(file, scaling)
        if decoded:
            return decoded
    opened = Image.open(file, formats=_FORMATS)
    # A phone's JPEG carries a preview or a depth map as a second frame.
    frames = 1 if opened.format == "MPO" else getattr(opened, "n_frames", 1)
    check_size(*opened.size, frames)
    is_16_bit_colour = (
        opened.format in ("PNG", "TIFF")
        and opened.mode.startswith("RGB")
        and any(";16" in str(tile.args) for tile in opened.tile)
    )
    if is_16_bit_colour and scaling.bit_depth < 16:
        raise UnreadableImageError(
            "`bit-depth` cannot be applied to a 16-bit colour PNG; convert it to TIFF, or to 8 bits"
        )
    opened.load()
    is_turned = opened.getexif().get(ExifTags.Base.Orientation) in range(2, 9)
    decoded = replace(_to_rgb(ImageOps.exif_transpose(opened), scaling), is_turned=is_turned)
    if is_16_bit_colour and opened.format == "TIFF":  # only the high bytes have been read
        return replace(decoded, deep_peak=256 * int(np.asarray(decoded.image).max()) + 255)
    return replace(decoded, is_truncated=is_16_bit_colour)


def _to_rgb(image: Image.Image, scaling: IntensityScaling) -> Decoded:
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if scaling.window:
            return Decoded(apply_window(values, *scaling.window), windowed=True)
        return from_floats(values) if image.mode == "F" else from_16_bit(values, scaling.bit_depth)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return Decoded(image.convert("RGB"))


def from_memory(image: object, scaling: IntensityScaling) -> Decoded:
    """Convert a PIL image, or a uint8 array or tensor with its channels first, last or absent."""
    if isinstance(image, Image.Image):
        return _to_rgb(ImageOps.exif_transpose(image), scaling)
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8:
        raise UnreadableImageError(
            f"it is {pixels.dtype}; give a PIL image or uint8 pixels, before any normalization"
        )
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[2] not in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UnreadableImageError(f"its shape {pixels.shape} is not that of one 2D image")
    if pixels.shape[2:] == (1,):
        pixels = pixels[..., 0]
    return _to_rgb(Image.fromarray(pixels), scaling)


def joined_channels(channels: list[Decoded]) -> Decoded:
    """Make one image of two or three grey ones. A third channel that is missing stays black."""
    if len({channel.image.size for channel in channels}) > 1:
        raise UnreadableImageError("its channels differ in size")
    bands = [channel.image.convert("L") for channel in channels]
    bands += [Image.new("L", bands[0].size)] * (3 - len(bands))
    return replace(channels[0], image=Image.merge("RGB", bands))
