"""The settings in the configuration of pretrained weights: their network and normalization."""

from typing import Any

import timm
from PIL import Image

from fl_sim.io.files import read_json
from fl_sim.models.factory import RESERVED_MODEL_ARGS, model_implied_by
from fl_sim.models.locations import companion_file
from fl_sim.models.naming import MINI, timm_config
from fl_sim.settings.fields import RawSettings, Settings
from fl_sim.settings.values import is_weights_path
from fl_sim.utils.errors import InputError

_DINOV2_SIZES = {384: "small", 768: "base", 1024: "large"}
_USUAL_IMAGE_SIZE = 224
_TRANSFORMERS_VITS = ("vit", "vit_mae", "deit", "dinov2", "dinov2_with_registers")
_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


def settings_from_weights(settings: Settings) -> RawSettings:
    """Read the settings that the weights imply. There are none if no configuration is found."""
    weights = settings.weights
    name = settings.model if weights == "pretrained" else weights.removeprefix("timm/")
    if name != MINI and not is_weights_path(weights) and timm.is_model(name):
        config = timm_config(name)
        # timm builds OpenAI's CLIP with another GELU than it was trained with, and says so there.
        quick = any("QuickGELU" in note for note in config.notes or ())
        arguments = {"act_layer": "quick_gelu"} if quick else {}
        return {"model": name, "model_args": arguments, "mean": config.mean, "std": config.std}
    if weights == "pretrained":
        return {}
    try:
        described = _read_config(weights, "config.json")
        if "model_type" in described:
            return _from_transformers(weights, described, settings.image_size)
        if "architecture" in described:
            return _from_timm(described)
        open_clip = _read_config(weights, "open_clip_config.json")
        return _normalization(open_clip.get("preprocess_cfg", {}))
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"the configuration of {weights} is damaged: {error!r}.") from error


def _read_config(weights: str, name: str) -> dict[str, Any]:
    file = companion_file(weights, name)
    content = read_json(file) if file else None
    return content if isinstance(content, dict) else {}


def _normalization(config: dict[str, Any], prefix: str = "") -> RawSettings:
    return {key: config[prefix + key] for key in ("mean", "std") if prefix + key in config}


def _from_timm(config: dict[str, Any]) -> RawSettings:
    name = config["architecture"]
    if not timm.is_model(str(name)):  # another program's file
        return {}
    pretrained = config.get("pretrained_cfg", config)
    arguments = {
        key: value
        for key, value in config.get("model_args", {}).items()
        if not RESERVED_MODEL_ARGS.fullmatch(key)
    }
    if pretrained.get("tag") == "openai":
        arguments["act_layer"] = "quick_gelu"
    settings: RawSettings = {"model": name, "model_args": arguments}
    if "input_size" in pretrained:
        settings["image_size"] = pretrained["input_size"][-1]
    return settings | _normalization(pretrained)


def _from_transformers(
    weights: str, config: dict[str, Any], wanted_size: int | None
) -> RawSettings:
    preprocessing = _transformers_preprocessing(weights)
    model_type = config["model_type"]
    if model_type not in _TRANSFORMERS_VITS:
        return preprocessing
    name, arguments = _timm_equivalent(config)
    image_size = config.get("image_size", 224)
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


def _timm_equivalent(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Translate a Transformers ViT into a timm name and its `model-args`."""
    is_dinov2 = config["model_type"].startswith("dinov2")
    width = config.get("hidden_size", 768)
    activation = config.get("hidden_act", "gelu")
    if is_dinov2:
        mlp_ratio = config.get("mlp_ratio", 4)
    else:
        mlp_ratio = config.get("intermediate_size", 3072) / width
    arguments = {
        "embed_dim": width,
        "depth": config.get("num_hidden_layers", 12),
        "num_heads": config.get("num_attention_heads", 12),
        "patch_size": config.get("patch_size", 14 if is_dinov2 else 16),
        "mlp_ratio": mlp_ratio,
        "qkv_bias": config.get("qkv_bias", True),
        "act_layer": _ACTIVATIONS.get(activation, activation),
        "norm_eps": config.get("layer_norm_eps", 1e-6 if is_dinov2 else 1e-12),
    }
    if config["model_type"] == "deit":
        return "deit_base_distilled_patch16_224", arguments
    if not is_dinov2:
        return "vit_base_patch16_224", arguments

    size = _DINOV2_SIZES.get(width, "base")
    if config.get("use_swiglu_ffn"):
        size = "giant"
        hidden = (int(width * mlp_ratio * 2 / 3) + 7) // 8 * 8
        arguments["mlp_ratio"] = (2 * hidden + 0.5) / width
        del arguments["act_layer"]
    registers = config.get("num_register_tokens", 0)
    if not registers:
        return f"vit_{size}_patch14_dinov2", arguments
    arguments["reg_tokens"] = registers
    return f"vit_{size}_patch14_reg4_dinov2", arguments
