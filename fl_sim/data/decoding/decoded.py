"""The result of decoding an image file, and the ways in which decoding can fail."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from fl_sim.utils import limits


class UnreadableImageError(Exception):
    """An image cannot be decoded. The message is the cause, worded to follow the file's name."""


class MissingDecoderError(UnreadableImageError):
    """A decoder is not installed. The file may be intact, so it is never skipped as damaged."""


class NoPixelsError(UnreadableImageError):
    """A DICOM file holds something other than an image, such as a structured report."""


@dataclass(frozen=True)
class Decoded:
    """An 8-bit RGB image, with what decoding it has shown about its file."""

    image: Image.Image
    deep_peak: int | None = None
    """The brightest value of a 16-bit image, which tells how many bits are in use."""
    windowed: bool = False
    """True if the setting `window` was applied. A DICOM file's own window does not count."""
    needs_window: bool = False
    """True for a CT image to which no window was applied."""
    patient: str = ""
    """A DICOM file's PatientID."""
    is_truncated: bool = False
    """True for 16-bit colour of which only the high 8 bits can be read."""
    is_turned: bool = False
    """True if an EXIF tag has rotated or mirrored it."""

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
        raise UnreadableImageError(
            f"it has {frames} frames; save each as an image of its own or, if it is DICOM, "
            "set `slices` to all"
        )
