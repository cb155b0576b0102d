"""Resize and normalize cached images on the device, so that only uint8 pixels are copied to it."""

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
    """A description of the model's input. Its bounds are checked when an exported model is read.

    The field names are keys of model.json, and the repr is part of the feature cache's key.
    """

    side: Annotated[int, Field(ge=1, le=2048)]
    """The image size, in pixels. The model's input is square."""
    mean: Annotated[tuple[Annotated[float, Field(allow_inf_nan=False)], ...], _BY_CHANNEL]
    std: Annotated[tuple[Annotated[float, Field(gt=0, allow_inf_nan=False)], ...], _BY_CHANNEL]
    interpolation: Interpolation = "bilinear"


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        # A copy from pinned memory does not wait for the GPU's queue to drain.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Preprocessor:
    def __init__(self, preprocessing: Preprocessing, device: torch.device) -> None:
        self.preprocessing = preprocessing
        self.device = device
        self._mean = (255 * torch.tensor(preprocessing.mean).view(1, -1, 1, 1)).to(device)
        self._std = (255 * torch.tensor(preprocessing.std).view(1, -1, 1, 1)).to(device)

    def __call__(self, pixels: np.ndarray) -> Tensor:
        """Turn uint8 (images, height, width, 1 or 3) into normalized (images, 3, size, size)."""
        return self.normalized(self.resized(pixels))

    def resized(self, pixels: np.ndarray) -> Tensor:
        """Give images at the model's size, with their own channels and values from 0 to 255."""
        images = to_device(pixels, self.device).permute(0, 3, 1, 2).contiguous().float()
        image_size = self.preprocessing.side
        shape = (image_size, image_size)
        if self.preprocessing.interpolation == "bicubic" and images.shape[2:] != shape:
            # With `antialias`, the kernel is Pillow's, which decodes files and made the weights.
            images = functional.interpolate(images, shape, mode="bicubic", antialias=True)
            images = images.clamp(0, 255)
        elif max(images.shape[2:]) > image_size:
            images = functional.interpolate(images, shape, mode="bilinear", antialias=True)
        elif images.shape[2:] != shape:
            # In deterministic mode, `interpolate` is slow on a GPU for the sake of its gradient.
            images = torch.ops.aten.upsample_bilinear2d(images, list(shape), False)
        return images

    def normalized(self, images: Tensor) -> Tensor:
        return (images - self._mean) / self._std
