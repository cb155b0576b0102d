"""One image file, as people save them, to 8-bit RGB."""

from dataclasses import dataclass, replace
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fl_sim.basics import limits

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
IMAGE_SUFFIXES = frozenset(
    (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".dcm", ".dicom")
)


class UnreadableImageError(Exception):
    """Its text is the cause, to follow the file's name."""


@dataclass(frozen=True)
class Decoded:
    image: Image.Image
    deep_peak: int | None = None
    """The brightest value of a 16-bit image, which tells how many of its bits are in use."""

    def pixels(self, height: int, width: int, interpolation: str) -> np.ndarray:
        return np.array(self.image.resize((width, height), Image.Resampling[interpolation.upper()]))


def is_dicom(file: IO[bytes]) -> bool:
    marker = file.read(132)[128:]
    file.seek(0)
    return marker == b"DICM"


def decode(file: IO[bytes], bit_depth: int = 16) -> Decoded:
    try:
        return (_decode_dicom if is_dicom(file) else _decode_picture)(file, bit_depth)
    except UnreadableImageError:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"over the limit of {limits.IMAGE_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError("not a PNG, JPEG, TIFF, BMP, WebP or DICOM image") from error
    except Exception as error:  # decoders raise all kinds of errors on damaged files
        raise UnreadableImageError(str(error) or type(error).__name__) from error


def _check_extent(width: int, height: int, frames: int) -> None:
    if width * height > limits.IMAGE_PIXELS:
        raise UnreadableImageError(
            f"{width} x {height} is over the limit of {limits.IMAGE_PIXELS:,} pixels"
        )
    if frames > 1:
        raise UnreadableImageError(f"it has {frames} frames; save each as an image of its own")


def _decode_picture(file: IO[bytes], bit_depth: int) -> Decoded:
    opened = Image.open(file, formats=_FORMATS)
    # A phone's JPEG carries a preview or a depth map as a second frame.
    _check_extent(*opened.size, 1 if opened.format == "MPO" else getattr(opened, "n_frames", 1))
    opened.load()
    return to_rgb(ImageOps.exif_transpose(opened), bit_depth)


def to_rgb(image: Image.Image, bit_depth: int = 16) -> Decoded:
    if image.mode.startswith("I"):
        return _from_deep(np.asarray(image), bit_depth)
    if image.mode == "F":
        values = np.asarray(image)
        if not (values.min() >= 0 and values.max() <= 1):
            raise UnreadableImageError("its floating-point values are outside 0 to 1; scale them")
        return Decoded(_scaled(values, 0, 1))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return Decoded(image.convert("RGB"))


def _from_deep(values: np.ndarray, bit_depth: int) -> Decoded:
    white = 2**bit_depth - 1
    if values.min() < 0 or values.max() > white:
        raise UnreadableImageError(
            f"its values run from {values.min()} to {values.max()}, outside the 0 to {white} "
            f"of bit-depth {bit_depth}"
        )
    return Decoded(_scaled(values, 0, white), int(values.max()))


def _scaled(values: np.ndarray, black: float, white: float) -> Image.Image:
    levels = (values.astype(np.float32) - black) * np.float32(255 / (white - black))
    return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8)).convert("RGB")


def _decode_dicom(file: IO[bytes], bit_depth: int) -> Decoded:
    try:
        import pydicom
        from pydicom.pixels import apply_color_lut, apply_modality_lut
    except ImportError as error:
        raise UnreadableImageError("DICOM needs pydicom: install fl-sim's extra `dicom`") from error
    scan = pydicom.dcmread(file)
    if "PixelData" not in scan:
        raise UnreadableImageError("this DICOM file holds no image")
    _check_extent(scan.Columns, scan.Rows, int(scan.get("NumberOfFrames") or 1))
    values = scan.pixel_array
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(values, scan)
        return Decoded(_scaled(colours, 0, np.iinfo(colours.dtype).max))
    if values.ndim == 2 and scan.get("WindowWidth") and scan.get("WindowCenter") is not None:
        # The window is how the image is meant to be seen. A file may list several.
        centre, width = (float(np.ravel(tag)[0]) for tag in (scan.WindowCenter, scan.WindowWidth))
        black = centre - width / 2
        decoded = Decoded(
            _scaled(apply_modality_lut(values, scan), black, black + max(width - 1, 1))
        )
    elif scan.BitsStored == 16 and values.min() >= 0:  # the file does not say how many it uses
        decoded = _from_deep(values, bit_depth)
    else:
        black = -(2 ** (scan.BitsStored - 1)) if scan.PixelRepresentation else 0
        decoded = Decoded(_scaled(values, black, black + 2**scan.BitsStored - 1))
    inverted = scan.PhotometricInterpretation == "MONOCHROME1"
    return replace(decoded, image=ImageOps.invert(decoded.image)) if inverted else decoded


def from_memory(image: object, bit_depth: int = 16) -> Decoded:
    """A PIL image, or a uint8 array or tensor with its channels first, last or absent."""
    if isinstance(image, Image.Image):
        return to_rgb(ImageOps.exif_transpose(image), bit_depth)
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8:
        raise UnreadableImageError(
            f"it is {pixels.dtype}; give a PIL image or uint8 pixels, before any normalization"
        )
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[2] not in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UnreadableImageError(f"its shape {pixels.shape} is not that of one 2D image")
    return to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))
