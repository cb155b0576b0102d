"""From values of many bits to 256 grey levels, and what decoding an image gives."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from fl_sim.settings.fields import Settings
from fl_sim.utils import limits


class UnreadableImageError(Exception):
    """Its text is the cause, to follow the file's name."""


class MissingDecoderError(UnreadableImageError):
    """The file may be whole, so it is never skipped as damaged."""


class NoPixelsError(UnreadableImageError):
    """A DICOM object of another kind, such as a report."""


@dataclass(frozen=True)
class Greys:
    """The settings that say which value is black, and which is white."""

    bit_depth: int = 16
    window: tuple[float, float] | None = None
    by_the_standard: bool = True

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.bit_depth, settings.window, settings.dicom_decoding == "standard")


@dataclass(frozen=True)
class Decoded:
    image: Image.Image
    deep_peak: int | None = None
    """The brightest value of a 16-bit image, which tells how many of its bits are in use."""
    windowed: bool = False
    """Whether the run's own window was applied."""
    wants_window: bool = False
    patient: str = ""
    is_truncated: bool = False
    """Whether it has 16 bits of colour, of which only the high 8 can be read."""

    def pixels(self, height: int, width: int, interpolation: str) -> np.ndarray:
        return np.array(self.image.resize((width, height), Image.Resampling[interpolation.upper()]))


def check_extent(width: int, height: int, frames: int) -> None:
    if width * height > limits.IMAGE_PIXELS:
        raise UnreadableImageError(
            f"{width} x {height} is over the limit of {limits.IMAGE_PIXELS:,} pixels"
        )
    if frames > 1:
        raise UnreadableImageError(f"it has {frames} frames; save each as an image of its own")


def scaled(values: np.ndarray, black: float, white: float) -> Image.Image:
    levels = (values.astype(np.float32) - black) * np.float32(255 / (white - black))
    return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8)).convert("RGB")


def through_window(values: np.ndarray, centre: float, width: float) -> Image.Image:
    """DICOM's linear function, which a 16-bit PNG gets without pydicom."""
    black = centre - width / 2
    return scaled(values, black, black + max(width - 1, 1))


def from_deep(values: np.ndarray, bit_depth: int) -> Decoded:
    white = 2**bit_depth - 1
    if values.min() < 0 or values.max() > white:
        raise UnreadableImageError(
            f"its values run from {values.min()} to {values.max()}, outside the 0 to {white} "
            f"of bit-depth {bit_depth}; set `bit-depth` or `window`"
        )
    return Decoded(scaled(values, 0, white), int(values.max()))


def from_floats(values: np.ndarray) -> Decoded:
    if not (values.min() >= 0 and values.max() <= 1):
        raise UnreadableImageError(
            "its floating-point values are outside 0 to 1; scale them, or set `window`"
        )
    return Decoded(scaled(values, 0, 1))
