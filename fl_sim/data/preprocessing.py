"""From cached bytes to what the model sees. Bytes travel to the device, and grow there."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from fl_sim.settings.values import Interpolation

_BY_CHANNEL = Field(min_length=3, max_length=3)


@dataclass(frozen=True)
class Preprocessing:
    """The bounds are checked when it is read from an exported model."""

    side: Annotated[int, Field(ge=1, le=2048)]
    mean: Annotated[tuple[Annotated[float, Field(allow_inf_nan=False)], ...], _BY_CHANNEL]
    std: Annotated[tuple[Annotated[float, Field(gt=0, allow_inf_nan=False)], ...], _BY_CHANNEL]
    interpolation: Interpolation = "bilinear"


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    # A copy from pinned memory does not wait for the GPU's queue to drain.
    return (
        tensor.pin_memory().to(device, non_blocking=True)
        if device.type == "cuda"
        else tensor.to(device)
    )


class Preprocessor:
    def __init__(self, preprocessing: Preprocessing, device: torch.device) -> None:
        self.preprocessing = preprocessing
        self.device = device
        mean, std = (
            torch.tensor(v).view(1, -1, 1, 1) for v in (preprocessing.mean, preprocessing.std)
        )
        self._mean, self._std = (255 * mean).to(device), (255 * std).to(device)

    def __call__(self, pixels: np.ndarray) -> Tensor:
        """(images, height, width, 1 or 3) bytes to normalized (images, 3, side, side) floats."""
        images = to_device(pixels, self.device).permute(0, 3, 1, 2).contiguous().float()
        side = self.preprocessing.side
        if self.preprocessing.interpolation == "bicubic" and images.shape[2:] != (side, side):
            # With `antialias`, the kernel is Pillow's, which decodes files and made the weights.
            images = functional.interpolate(images, (side, side), mode="bicubic", antialias=True)
            images = images.clamp(0, 255)
        elif max(images.shape[2:]) > side:
            images = functional.interpolate(images, (side, side), mode="bilinear", antialias=True)
        elif images.shape[2:] != (side, side):
            # For its gradient's sake, `interpolate` is slow on a GPU that is asked to repeat.
            images = torch.ops.aten.upsample_bilinear2d(images, [side, side], False)
        return (images - self._mean) / self._std


def augment(pixels: np.ndarray, kind: str, rng: np.random.Generator) -> np.ndarray:
    """Shift each image by up to an eighth of its side, and with `crop-flip` mirror half of them."""
    count, height, width, _ = pixels.shape

    def shifted(length: int) -> np.ndarray:
        reach = max(1, length // 8)
        return (np.arange(length) + rng.integers(-reach, reach + 1, (count, 1))).clip(0, length - 1)

    rows, columns = shifted(height), shifted(width)
    if kind == "crop-flip":
        columns = np.where(rng.random((count, 1)) < 0.5, columns[:, ::-1], columns)
    augmented: np.ndarray = pixels[
        np.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]
    ]
    return augmented
