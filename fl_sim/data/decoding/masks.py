"""Decode a mask's file to the values that it stores. What they mean is decided for a whole set."""

from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fl_sim.data.decoding.decoded import UnreadableImageError, check_size
from fl_sim.utils import limits

_FORMATS = ("PNG", "GIF", "TIFF", "BMP", "JPEG", "WEBP")
_LOSSY_FORMATS = ("JPEG", "MPO")
_ROUNDING = 0.05  # floats that are saved as scaled integers come back nearly whole
_MAX_COLOUR_NOISE = 32
_EDGE_WIDTH = 5  # pixels; a wider band of grey is a region, and no blurred edge

_BRIGHT = [(0, 255, 0), (255, 0, 255), (0, 255, 255), (255, 255, 0), (255, 128, 0), (64, 96, 255)]
_FURTHER = [(64 + 37 * n % 192, 64 + 101 * n % 192, 64 + 59 * n % 192) for n in range(1, 122)]
PALETTE = np.array([(0, 0, 0), *_BRIGHT, *_FURTHER], np.uint8)
"""The colour in which each class is drawn."""

Colour = tuple[int, int, int]


class MaskValue(NamedTuple):
    """What a file stores in a pixel. A palette gives both a number and a colour."""

    number: int | None
    colour: Colour | None = None


class StoredMask(NamedTuple):
    """A mask as its file has it."""

    codes: np.ndarray
    """Each pixel's position in `values`."""
    values: tuple[MaskValue, ...]
    was_thresholded: bool = False


def decode_mask(file: IO[bytes]) -> StoredMask:
    """Decode a file by its content. Every failure is raised as an UnreadableImageError."""
    try:
        opened = Image.open(file, formats=_FORMATS)
        check_size(*opened.size, getattr(opened, "n_frames", 1))
        return _from_picture(ImageOps.exif_transpose(opened), opened.format in _LOSSY_FORMATS)
    except UnreadableImageError:
        raise
    except UnidentifiedImageError as error:
        raise UnreadableImageError("not a PNG, GIF, TIFF, BMP, JPEG or WebP mask") from error
    except Exception as error:  # decoders raise all kinds of errors on damaged files
        raise UnreadableImageError(" ".join(str(error).split()) or type(error).__name__) from error


def from_numbers(numbers: np.ndarray) -> StoredMask:
    """Describe an array of label numbers, of any type and any number of axes."""
    values = np.unique(numbers)
    wrong = values[(np.abs(values - values.round()) > _ROUNDING) | (values < -_ROUNDING)]
    if len(wrong) or not np.isfinite(values).all():
        raise UnreadableImageError(
            f"it has the value {wrong[0] if len(wrong) else values[-1]:g}, and labels are whole "
            "numbers from 0. Was it interpolated?"
        )
    if values.dtype.kind == "f":
        numbers, values = numbers.round(), np.unique(values.round())
    _check_count(len(values))
    codes = np.empty(numbers.shape, np.uint8)
    for row, part in enumerate(numbers):  # since a whole volume's positions would be int64
        codes[row] = np.searchsorted(values, part)
    return StoredMask(codes, tuple(MaskValue(int(value)) for value in values))


def _from_picture(picture: Image.Image, is_lossy: bool) -> StoredMask:
    if picture.mode.startswith(("I", "F")):
        return from_numbers(np.asarray(picture))
    if picture.mode == "P" and not _is_grey(np.reshape(picture.getpalette() or (), (-1, 3))):
        return _from_palette(picture)
    if picture.mode in ("1", "L", "P"):
        return _from_grey(np.asarray(picture.convert("L")), is_lossy)
    colours = _on_black(picture)
    if _is_grey(colours, _MAX_COLOUR_NOISE if is_lossy else 0):
        grey = _from_grey(colours.max(axis=2), is_lossy)
        values = [MaskValue(level, _grey(level or 0)) for level, _ in grey.values]
        return grey._replace(values=tuple(values))
    if is_lossy:
        raise UnreadableImageError("JPEG has blurred this mask's colours; save it as PNG")
    return _from_colours(colours)


def _grey(level: int) -> Colour:
    return level, level, level


def _is_grey(colours: np.ndarray, tolerance: int = 0) -> bool:
    return bool(np.ptp(colours, axis=-1).max() <= tolerance)


def _on_black(picture: Image.Image) -> np.ndarray:
    """Return the colours, with whatever is transparent as the background."""
    pixels = np.array(picture.convert("RGBA"))
    colours, alpha = pixels[..., :3], pixels[..., 3]
    if not colours.any() and alpha.min() < alpha.max():  # the mask is drawn in the alpha channel
        return alpha[..., None].repeat(3, axis=2)
    colours[alpha == 0] = 0
    return colours


def _from_palette(picture: Image.Image) -> StoredMask:
    indices = from_numbers(np.asarray(picture))
    palette = [*(picture.getpalette() or ()), *[0] * 768]
    values = []
    for index, _ in indices.values:
        start = 3 * (index or 0)
        red, green, blue = palette[start : start + 3]
        values.append(MaskValue(index, (red, green, blue)))
    return indices._replace(values=tuple(values))


def _from_colours(colours: np.ndarray) -> StoredMask:
    packed = from_numbers(colours.astype(np.int32) @ np.array([2**16, 2**8, 1], np.int32))
    values = []
    for number, _ in packed.values:
        red, green, blue = (number or 0).to_bytes(3)
        values.append(MaskValue(red if red == green == blue else None, (red, green, blue)))
    return packed._replace(values=tuple(values))


def _from_grey(levels: np.ndarray, is_lossy: bool) -> StoredMask:
    """Read grey levels. Black and white with a blurred edge is cut at half."""
    present = np.flatnonzero(np.bincount(levels.ravel()))
    if not present[-1]:
        return from_numbers(levels)
    is_blurred = present[-1] >= 250 and (
        len(present[present >= 128]) > 3 or _has_off_white(present)
    )
    if (is_lossy or is_blurred) and present[-1] >= 128 and not _has_grey_region(levels):
        return from_numbers(np.where(levels >= 128, 255, 0))._replace(was_thresholded=True)
    if is_lossy:
        raise UnreadableImageError(
            "it is a JPEG that is not black and white, so its labels are lost; save it as PNG"
        )
    return from_numbers(levels)


def _has_off_white(present: np.ndarray) -> bool:
    return len(present[present >= 240]) > 1


def _has_grey_region(levels: np.ndarray) -> bool:
    from scipy.ndimage import minimum_filter  # most masks need no SciPy

    is_grey = (levels >= 32) & (levels < 224)
    return bool(minimum_filter(is_grey, _EDGE_WIDTH, mode="constant").any())


def _check_count(values: int) -> None:
    if values > limits.STRUCTURES + 1:
        raise UnreadableImageError(
            f"it has {values:,} different values, so it is an image or was interpolated; a mask "
            f"has at most {limits.STRUCTURES} structures"
        )
