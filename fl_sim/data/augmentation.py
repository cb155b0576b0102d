"""The random changes to a batch of training images that the setting `augment` names."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from fl_sim.utils.code_hashes import code_digest
from fl_sim.utils.errors import InputError, describe_exception

Transform = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Augmentation:
    """Shifts are made on the stored pixels, and the rest at the model's size, in order."""

    def __init__(self, names: str, root: str = "") -> None:
        self._crop = next((name for name in names.split(",") if name in _CROPS), "")
        self._transforms = [
            _TRANSFORMS.get(name) or _checked(name, own_function(name, root))
            for name in names.split(",")
            if name not in _CROPS
        ]

    def shifted(
        self, pixels: np.ndarray, targets: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        if not self._crop:
            return pixels, targets
        sources = _draw_shifts(pixels.shape[:3], self._crop, rng)
        return pixels[sources], targets[sources] if _are_masks(targets) else targets

    def transformed(
        self, images: Tensor, targets: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Change images whose values are from 0 to 255. Transforms see three channels of 0 to 1."""
        if not self._transforms:
            return images, targets
        images = images.expand(-1, 3, -1, -1) / 255
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.integers(2**63)))
            for transform in self._transforms:
                images, targets = transform(images, targets)
        return 255 * images, targets


def _are_masks(targets: np.ndarray | Tensor) -> bool:
    return targets.ndim == 3


def _draw_shifts(
    shape: tuple[int, ...], kind: str, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Shift each image by up to an eighth of its size, and with `crop-flip` mirror half of them.

    The result indexes a batch, with the place that each pixel comes from.
    """
    count, height, width = shape

    def shifted_indices(length: int) -> np.ndarray:
        max_shift = max(1, length // 8)
        shifts = rng.integers(-max_shift, max_shift + 1, (count, 1))
        return (np.arange(length) + shifts).clip(0, length - 1)

    rows = shifted_indices(height)
    columns = shifted_indices(width)
    if kind == "crop-flip":
        columns = np.where(rng.random((count, 1)) < 0.5, columns[:, ::-1], columns)
    return np.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]


def _flip_rotate(images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Give each image one of the square's eight orientations."""
    orientations = torch.randint(8, (len(images),)).tolist()

    def turned(batch: Tensor) -> Tensor:
        pictures = []
        for picture, orientation in zip(batch, orientations, strict=True):
            mirrored = picture.flip(-1) if orientation >= 4 else picture
            pictures.append(mirrored.rot90(orientation % 4, (-2, -1)))
        return torch.stack(pictures) if pictures else batch

    return turned(images), turned(targets) if _are_masks(targets) else targets


def _colour(images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    # On a whole batch, torchvision would give every image the same change.
    jitter = v2.ColorJitter(brightness=0.2, contrast=0.2, saturation=0.2, hue=0.05)
    return torch.stack([jitter(image) for image in images]) if len(images) else images, targets


_CROPS = ("crop", "crop-flip")
_TRANSFORMS: dict[str, Transform] = {"flip-rotate": _flip_rotate, "colour": _colour}


def own_function(name: str, root: str = "") -> Any:
    """Import a user's `module:function`, from Python's path or else from `root`."""
    module, _, attribute = name.partition(":")
    if root and root not in sys.path:
        sys.path.append(root)
    try:
        return getattr(import_module(module), attribute)
    except Exception as error:  # a user's module may raise anything
        raise InputError(f"cannot import augment '{name}': {describe_exception(error)}") from error


def own_function_code(name: str) -> str:
    """Hash a user's function, with all the user's code that it reaches."""
    return code_digest(_as_class(name, id(own_function(name))), name) if name else ""


@cache
def _as_class(name: str, identity: int) -> type:
    """Wrap the function, since hashes are of classes. `identity` tells a redefined one apart."""
    return type("", (), {"__module__": name.partition(":")[0], "function": own_function(name)})


def _checked(name: str, function: Any) -> Transform:
    def transform(images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if _are_masks(targets):  # so that torchvision's transforms move them with the images
            images, targets = tv_tensors.Image(images), tv_tensors.Mask(targets)
        result = function(images, targets)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not (is_pair and all(isinstance(one, Tensor) for one in result)):
            raise InputError(f"augment '{name}' must return two tensors: the images and targets.")
        if result[0].shape != images.shape or len(result[1]) != len(targets):
            raise InputError(
                f"augment '{name}' must keep a batch's shape, {tuple(images.shape)}, and a target "
                "for each image."
            )
        return result[0].as_subclass(Tensor), result[1].as_subclass(Tensor)

    return transform
