"""Scaling values of many bits to 256 grey levels, by bit depth or by a window."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from fl_sim.data.decoding.decoded import Decoded, UnreadableImageError
from fl_sim.settings.fields import Settings


@dataclass(frozen=True)
class IntensityScaling:
    """The settings that say which value is black, and which is white."""

    bit_depth: int = 16
    window: tuple[float, float] | None = None
    standard_dicom: bool = True
    """If this is false, DICOM is decoded as release 0.1.0 did."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.bit_depth, settings.window, settings.dicom_decoding == "standard")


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
