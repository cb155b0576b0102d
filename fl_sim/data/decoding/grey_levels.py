"""Map values of many bits to 256 grey levels, and define the result and errors of decoding."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from fl_sim.settings.fields import Settings
from fl_sim.utils import limits


class UnreadableImageError(Exception):
    """An image cannot be decoded. The message is the cause, worded to follow the file's name."""


class MissingDecoderError(UnreadableImageError):
    """A decoder is not installed. The file may be intact, so it is never skipped as damaged."""


class NoPixelsError(UnreadableImageError):
    """A DICOM file holds something other than an image, such as a structured report."""


@dataclass(frozen=True)
class Greys:
    """These settings say which value is black, and which is white."""

    bit_depth: int = 16
    window: tuple[float, float] | None = None
    standard_dicom: bool = True
    """If this is false, DICOM is decoded as release 0.1.0 did."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.bit_depth, settings.window, settings.dicom_decoding == "standard")


@dataclass(frozen=True)
class Decoded:
    """This is an 8-bit RGB image, with what decoding it has shown about its file."""

    image: Image.Image
    deep_peak: int | None = None
    """This is the brightest value of a 16-bit image, which tells how many bits are in use."""
    windowed: bool = False
    """This is true if the setting `window` was applied."""
    needs_window: bool = False
    """This is true for a CT image to which no window was applied."""
    patient: str = ""
    is_truncated: bool = False
    """This is true for 16-bit colour of which only the high 8 bits can be read."""

    def pixels(self, height: int, width: int, interpolation: str) -> np.ndarray:
        """Return the resized image, shaped (height, width, 3)."""
        return np.array(self.image.resize((width, height), Image.Resampling[interpolation.upper()]))


def check_size(width: int, height: int, frames: int) -> None:
    """Refuse an image that has too many pixels, or more than one frame."""
    if width * height > limits.IMAGE_PIXELS:
        raise UnreadableImageError(
            f"{width} x {height} is over the limit of {limits.IMAGE_PIXELS:,} pixels"
        )
    if frames > 1:
        raise UnreadableImageError(f"it has {frames} frames; save each as an image of its own")


def scale_to_rgb(values: np.ndarray, black: float, white: float) -> Image.Image:
    """Map `black` to 0 and `white` to 255, linearly, and clip what lies outside."""
    levels = (values.astype(np.float32) - black) * np.float32(255 / (white - black))
    return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8)).convert("RGB")


def apply_window(values: np.ndarray, centre: float, width: float) -> Image.Image:
    """Apply DICOM's linear window. A 16-bit PNG gets it too, so this does not use pydicom."""
    black = centre - width / 2
    return scale_to_rgb(values, black, black + max(width - 1, 1))


def from_16_bit(values: np.ndarray, bit_depth: int) -> Decoded:
    """Scale integers that use up to `bit_depth` bits."""
    white = 2**bit_depth - 1
    if values.min() < 0 or values.max() > white:
        raise UnreadableImageError(
            f"its values run from {values.min()} to {values.max()}, outside the 0 to {white} "
            f"of bit-depth {bit_depth}; set `bit-depth` or `window`"
        )
    return Decoded(scale_to_rgb(values, 0, white), int(values.max()))


def from_floats(values: np.ndarray) -> Decoded:
    if not (values.min() >= 0 and values.max() <= 1):
        raise UnreadableImageError(
            "its floating-point values are outside 0 to 1; scale them, or set `window`"
        )
    return Decoded(scale_to_rgb(values, 0, 1))
