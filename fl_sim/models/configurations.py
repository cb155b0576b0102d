"""The settings in the configuration of pretrained weights: their network and normalization."""

from typing import Any

import timm
from PIL import Image

from fl_sim.io.files import read_json
from fl_sim.models.factory import RESERVED_MODEL_ARGS, model_implied_by
from fl_sim.models.locations import companion_file
from fl_sim.models.naming import MINI, timm_config
from fl_sim.models.pooling import TOKEN_AND_MEAN
from fl_sim.models.transformers_configurations import timm_equivalent, vision_config
from fl_sim.settings.fields import RawSettings, Settings
from fl_sim.settings.values import is_weights_path
from fl_sim.utils.errors import InputError

_USUAL_IMAGE_SIZE = 224
# Virchow's configuration leaves these to the code on its model card.
_VIRCHOW_ARGUMENTS = {"mlp_layer": "SwiGLUPacked", "global_pool": TOKEN_AND_MEAN}


def settings_from_weights(settings: Settings) -> RawSettings:
    """Read the settings that the weights imply. There are none if no configuration is found."""
    weights = settings.weights
    name = settings.model if weights == "pretrained" else weights.removeprefix("timm/")
    if name != MINI and not is_weights_path(weights) and timm.is_model(name):
        config = timm_config(name)
        # timm builds OpenAI's CLIP with another GELU than it was trained with, and says so there.
        quick = any("QuickGELU" in note for note in config.notes or ())
        arguments = {"act_layer": "quick_gelu"} if quick else {}
        implied = {"model": name, "model_args": arguments, "mean": config.mean, "std": config.std}
        return implied | _interpolation(config.interpolation)
    if weights == "pretrained":
        return {}
    try:
        described = _read_config(weights, "config.json")
        if "model_type" in described:
            return _from_transformers(weights, described, settings.image_size)
        if "architecture" in described:
            return _from_timm(described)
        return _from_open_clip(_read_config(weights, "open_clip_config.json"))
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"the configuration of {weights} is damaged: {error!r}.") from error


def _read_config(weights: str, name: str) -> dict[str, Any]:
    file = companion_file(weights, name)
    content = read_json(file) if file else None
    return content if isinstance(content, dict) else {}


def _normalization(config: dict[str, Any], prefix: str = "") -> RawSettings:
    return {key: config[prefix + key] for key in ("mean", "std") if prefix + key in config}


def _interpolation(name: object) -> RawSettings:
    return {"interpolation": "bicubic"} if name == "bicubic" else {}


def _unreserved(arguments: dict[str, Any]) -> dict[str, Any]:
    """Drop the model arguments that other settings and the data decide."""
    return {key: item for key, item in arguments.items() if not RESERVED_MODEL_ARGS.fullmatch(key)}


def _from_timm(config: dict[str, Any]) -> RawSettings:
    name = config["architecture"]
    if not timm.is_model(str(name)):  # another program's file
        return {}
    pretrained = config.get("pretrained_cfg", config)
    arguments = _unreserved(config.get("model_args", {}))
    tag = pretrained.get("tag") or ""
    if tag == "openai":
        arguments["act_layer"] = "quick_gelu"
    if tag.startswith("virchow"):
        arguments |= _VIRCHOW_ARGUMENTS
    settings: RawSettings = {"model": name, "model_args": arguments}
    if "input_size" in pretrained:
        settings["image_size"] = pretrained["input_size"][-1]
    return settings | _normalization(pretrained) | _interpolation(pretrained.get("interpolation"))


def _from_transformers(
    weights: str, config: dict[str, Any], wanted_size: int | None
) -> RawSettings:
    preprocessing = _transformers_preprocessing(weights)
    network = timm_equivalent(config)
    if network is None:
        return preprocessing
    name, arguments = network
    model_type = config["model_type"]
    image_size = vision_config(config).get("image_size", 224)
    image_size -= image_size % arguments["patch_size"]  # as SigLIP's 384 pixels in patches of 14
    # Transformers skips stored positions as it shrinks them, which costs small images accuracy.
    is_small = (wanted_size or image_size) < _USUAL_IMAGE_SIZE
    arguments["antialias_positions"] = is_small or model_type == "dinov2_with_registers"
    return {
        "model": model_implied_by(weights) or name,
        "model_args": arguments,
        "image_size": image_size,
        **preprocessing,
    }


def _transformers_preprocessing(weights: str) -> RawSettings:
    processor = _read_config(weights, "preprocessor_config.json")
    settings: RawSettings = {"mean": 0, "std": 1}
    if processor.get("do_normalize", True):
        settings = _normalization(processor, "image_")
    if processor.get("resample") == Image.Resampling.BICUBIC:
        settings["interpolation"] = "bicubic"
    return settings


def _from_open_clip(config: dict[str, Any]) -> RawSettings:
    """Read open_clip_config.json. The features are those before the projection to the text's."""
    if not config:
        return {}
    preprocessing = config.get("preprocess_cfg", {})
    settings = _normalization(preprocessing)
    settings |= _interpolation(preprocessing.get("interpolation", "bicubic"))
    model = config.get("model_cfg", {})
    vision = model.get("vision_cfg", {})
    if vision.get("timm_model_name"):
        settings |= _open_clip_timm_tower(vision)
    elif vision:
        settings |= _open_clip_own_tower(vision, model.get("quick_gelu", False))
    return settings


def _open_clip_timm_tower(vision: dict[str, Any]) -> RawSettings:
    name = vision["timm_model_name"]
    if not timm.is_model(name):
        return {}
    arguments = _unreserved(vision.get("timm_model_kwargs") or {})
    pooling = vision.get("timm_pool", "avg")
    if pooling and name.startswith("vit_"):
        arguments["global_pool"] = pooling
        # With a projection, OpenCLIP changes the pooling of a network that it has built already.
        has_projection = vision.get("timm_proj", "linear") in ("linear", "mlp")
        if pooling == "avg" and has_projection and "_gap" not in name:
            arguments.setdefault("fc_norm", False)
    return {"model": name, "model_args": arguments, "image_size": vision.get("image_size", 224)}


def _open_clip_own_tower(vision: dict[str, Any], quick_gelu: bool) -> RawSettings:
    if not isinstance(vision.get("layers", 12), int):  # a ResNet
        return {}
    width = vision.get("width", 768)
    arguments = {
        "num_heads": width // vision.get("head_width", 64),
        "act_layer": "quick_gelu" if quick_gelu else "gelu",
    }
    is_plain = vision.get("pool_type", "tok") == "tok" and not vision.get("act_kwargs")
    if not is_plain:  # the tensors would load, and give other features, so the user must choose
        return {"model_args": arguments}
    arguments |= {
        "embed_dim": width,
        "depth": vision.get("layers", 12),
        "patch_size": vision.get("patch_size", 16),
        "mlp_ratio": vision.get("mlp_ratio", 4),
        "norm_eps": (vision.get("norm_kwargs") or {}).get("eps", 1e-5),
    }
    return {
        "model": "vit_base_patch16_clip_224",
        "model_args": arguments,
        "image_size": vision.get("image_size", 224),
    }
