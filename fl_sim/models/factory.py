"""Creating a network by its name, and describing the input that it expects."""

import re
from functools import partial
from typing import Any

import timm
from timm.layers import LayerNorm, PatchEmbed, SwiGLUPacked
from timm.models import VisionTransformer
from torch import nn

from fl_sim.data.preprocessing import Preprocessing
from fl_sim.models import own_network
from fl_sim.models.layers import BATCH_NORMS
from fl_sim.models.naming import MINI, is_own, timm_config
from fl_sim.models.pooling import TOKEN_AND_MEAN, use_token_and_mean
from fl_sim.settings.fields import Settings
from fl_sim.utils.errors import InputError

RESERVED_MODEL_ARGS = re.compile(
    r"pretrained.*|checkpoint_path|cache_dir|num_classes|img_size|in_chans|device|dtype"
)


def preprocessing(settings: Settings, image_size: int) -> Preprocessing:
    """Describe the model's input.

    Unless `mean` and `std` are set, pretrained weights get timm's values for them, and random
    weights get pixels in [-1, 1].
    """
    mean: tuple[float, ...] = (0.5,) * 3
    std = mean
    if settings.weights and settings.model != MINI:
        named_by_weights = settings.weights.removeprefix("timm/")
        config = timm_config(
            named_by_weights if timm.is_model(named_by_weights) else settings.model
        )
        # A network for grey images has one value, which serves all three channels.
        mean, std = (tuple(config.mean) * 3)[:3], (tuple(config.std) * 3)[:3]
    return Preprocessing(
        image_size, settings.mean or mean, settings.std or std, settings.interpolation or "bilinear"
    )


def create_network(
    name: str, arguments: dict[str, Any], classes: int, image_size: int
) -> nn.Module:
    """Create a network whose random weights are drawn from PyTorch's global generator."""
    if is_own(name):
        network = own_network.build(name, arguments, classes)
    else:
        network = _timm_network(name, arguments, classes, image_size)
    for module in network.modules():
        if isinstance(module, BATCH_NORMS) and module.momentum is not None:
            module.num_batches_tracked = None  # unused with a momentum, and it cannot be averaged
    return network


def _timm_network(name: str, arguments: dict[str, Any], classes: int, image_size: int) -> nn.Module:
    for key in filter(RESERVED_MODEL_ARGS.fullmatch, arguments):
        raise InputError(
            f"model-args cannot set '{key}', which other settings and the data decide."
        )
    given: dict[str, Any] = {**arguments, "num_classes": classes}
    if name == MINI or timm_config(name).fixed_input_size:
        given["img_size"] = image_size
    try:
        given = _in_timms_terms(given)
        network = _mini(image_size, given) if name == MINI else timm.create_model(name, **given)
        if arguments.get("global_pool") == TOKEN_AND_MEAN:
            use_token_and_mean(network)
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
        if isinstance(module, PatchEmbed) and image_size % module.patch_size[0]:
            raise InputError(
                f"image-size {image_size} is not a multiple of {name}'s patch size, "
                f"{module.patch_size[0]}."
            )
    return network


def _in_timms_terms(arguments: dict[str, Any]) -> dict[str, Any]:
    """Convert the `model-args` that are fl-sim's own, or for which timm takes a class."""
    converted = dict(arguments)
    converted.pop("antialias_positions", None)  # only `load_weights` reads it
    if "norm_eps" in converted:
        converted["norm_layer"] = partial(LayerNorm, eps=converted.pop("norm_eps"))
    if converted.get("global_pool") == TOKEN_AND_MEAN:
        converted["global_pool"] = "token"
    if "mlp_layer" in converted:
        if str(converted["mlp_layer"]).lower() != "swiglupacked":
            raise ValueError("the only mlp_layer is SwiGLUPacked")
        converted["mlp_layer"] = SwiGLUPacked
        converted.setdefault("act_layer", "silu")  # timm's ViT would pass it GELU
    return converted


def _mini(image_size: int, given: dict[str, Any]) -> nn.Module:
    shape = {"patch_size": max(4, image_size // 4), "embed_dim": 128, "depth": 4, "num_heads": 4}
    return VisionTransformer(**{**shape, **given})


def model_implied_by(weights: str) -> str | None:
    """Return timm's name for the network in a well-known repository, or else None."""
    if weights.startswith("timm/") and timm.is_model(weights.removeprefix("timm/")):
        return weights.removeprefix("timm/")
    match = re.fullmatch(r"facebook/dinov2-(small|base|large)", weights)
    if match:
        return f"vit_{match[1]}_patch14_dinov2"
    match = re.fullmatch(r"google/vit-(base|large)-patch(16|32)-(224|384)", weights)
    if match:
        return f"vit_{match[1]}_patch{match[2]}_{match[3]}"
    return None


def mlp_ratio(hidden: int, width: int) -> float:
    """Return the `mlp_ratio` that gives an MLP `hidden` units, though timm rounds down."""
    exact = hidden / width
    return exact if int(width * exact) == hidden else (hidden + 0.5) / width
