"""timm networks by name, and the input that each expects."""

import re
from functools import partial
from typing import Any

import timm
from timm.layers import LayerNorm, PatchEmbed
from timm.models import VisionTransformer
from torch import nn

from fl_sim.data.preprocessing import Preprocessing
from fl_sim.models import own_network
from fl_sim.models.layers import BATCH_NORMS
from fl_sim.models.naming import MINI, is_own, timm_config
from fl_sim.settings.fields import Settings
from fl_sim.utils.errors import InputError

SET_ELSEWHERE = re.compile(
    r"pretrained.*|checkpoint_path|cache_dir|num_classes|img_size|in_chans|device|dtype"
)


def preprocessing(settings: Settings, side: int) -> Preprocessing:
    """Without `mean` and `std`, what timm says of the model, or [-1, 1] for random weights."""
    mean: tuple[float, ...] = (0.5,) * 3
    std = mean
    if settings.weights and settings.model != MINI:
        named_by_weights = settings.weights.removeprefix("timm/")
        config = timm_config(
            named_by_weights if timm.is_model(named_by_weights) else settings.model
        )
        mean, std = ((*values, *values, *values)[:3] for values in (config.mean, config.std))
    return Preprocessing(
        side, settings.mean or mean, settings.std or std, settings.interpolation or "bilinear"
    )


def create_network(name: str, arguments: dict[str, Any], classes: int, side: int) -> nn.Module:
    """With random weights, drawn from PyTorch's global generator."""
    if is_own(name):
        network = own_network.build(name, arguments, classes)
    else:
        network = _timm_network(name, arguments, classes, side)
    for module in network.modules():
        if isinstance(module, BATCH_NORMS) and module.momentum is not None:
            module.num_batches_tracked = None  # unused with a momentum, and it has no mean
    return network


def _timm_network(name: str, arguments: dict[str, Any], classes: int, side: int) -> nn.Module:
    for key in filter(SET_ELSEWHERE.fullmatch, arguments):
        raise InputError(
            f"model-args cannot set '{key}', which other settings and the data decide."
        )
    sized = name == MINI or timm_config(name).fixed_input_size
    given: dict[str, Any] = {**arguments, "num_classes": classes} | (
        {"img_size": side} if sized else {}
    )
    given.pop("antialias_positions", None)  # for loading weights
    if "norm_eps" in given:  # timm takes no number for it
        given["norm_layer"] = partial(LayerNorm, eps=given.pop("norm_eps"))
    try:
        network = _mini(side, given) if name == MINI else timm.create_model(name, **given)
    except (
        TypeError,
        ValueError,
        AssertionError,
        RuntimeError,
        KeyError,
        ZeroDivisionError,
    ) as error:
        raise InputError(f"cannot build {name} with model-args {arguments}: {error}") from error
    for module in network.modules():
        if isinstance(module, PatchEmbed) and side % module.patch_size[0]:
            raise InputError(
                f"image-size {side} is not a multiple of {name}'s patch size, "
                f"{module.patch_size[0]}."
            )
    return network


def _mini(side: int, given: dict[str, Any]) -> nn.Module:
    shape = {"patch_size": max(4, side // 4), "embed_dim": 128, "depth": 4, "num_heads": 4}
    return VisionTransformer(**{**shape, **given})


def model_implied_by(weights: str) -> str | None:
    """The timm name of the network that a well-known repository holds."""
    if weights.startswith("timm/") and timm.is_model(weights.removeprefix("timm/")):
        return weights.removeprefix("timm/")
    if match := re.fullmatch(r"facebook/dinov2-(small|base|large)", weights):
        return f"vit_{match[1]}_patch14_dinov2"
    if match := re.fullmatch(r"google/vit-(base|large)-patch(16|32)-(224|384)", weights):
        return f"vit_{match[1]}_patch{match[2]}_{match[3]}"
    return None
