"""The settings that pretrained weights bring with them: their network, and their normalization."""

from pathlib import Path
from typing import Any

import timm
from PIL import Image

from fl_sim.io.files import read_json
from fl_sim.models.factory import SET_ELSEWHERE, model_implied_by
from fl_sim.models.locations import companion_file
from fl_sim.models.naming import MINI, timm_config
from fl_sim.settings.fields import RawSettings, Settings
from fl_sim.settings.values import is_weights_path
from fl_sim.utils.errors import InputError

_DINOV2_SIZES = {384: "small", 768: "base", 1024: "large"}
_USUAL_SIDE = 224
_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


def brought_settings(settings: Settings) -> RawSettings:
    """Empty if the weights have no configuration, or it cannot be had."""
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
        if "model_type" in (described := _read(weights, "config.json")):
            return _of_transformers(weights, described, settings.image_size)
        if "architecture" in described:
            return _of_timm(described)
        return _pixels(_read(weights, "open_clip_config.json").get("preprocess_cfg", {}))
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"the configuration of {weights} is damaged: {error!r}.") from error


def _read(weights: str, name: str) -> dict[str, Any]:
    file: Path | None = companion_file(weights, name)
    return content if file and isinstance(content := read_json(file), dict) else {}


def _pixels(config: dict[str, Any], prefix: str = "") -> RawSettings:
    return {key: config[prefix + key] for key in ("mean", "std") if prefix + key in config}


def _of_timm(config: dict[str, Any]) -> RawSettings:
    name, pixels = config["architecture"], config.get("pretrained_cfg", config)
    if not timm.is_model(str(name)):  # another program's file
        return {}
    arguments = {
        k: v for k, v in config.get("model_args", {}).items() if not SET_ELSEWHERE.fullmatch(k)
    }
    if pixels.get("tag") == "openai":
        arguments["act_layer"] = "quick_gelu"
    side = {"image_size": pixels["input_size"][-1]} if "input_size" in pixels else {}
    return {"model": name, "model_args": arguments, **side, **_pixels(pixels)}


def _of_transformers(weights: str, config: dict[str, Any], wanted: int | None) -> RawSettings:
    processor, kind = _read(weights, "preprocessor_config.json"), config["model_type"]
    pixels: RawSettings = (
        _pixels(processor, "image_")
        if processor.get("do_normalize", True)
        else {"mean": 0, "std": 1}
    )
    if processor.get("resample") == Image.Resampling.BICUBIC:
        pixels["interpolation"] = "bicubic"
    if kind not in ("vit", "vit_mae", "deit", "dinov2", "dinov2_with_registers"):
        return pixels
    width, is_dinov2 = config.get("hidden_size", 768), kind.startswith("dinov2")
    arguments = {
        "embed_dim": width,
        "depth": config.get("num_hidden_layers", 12),
        "num_heads": config.get("num_attention_heads", 12),
        "patch_size": config.get("patch_size", 14 if is_dinov2 else 16),
        "mlp_ratio": config.get("mlp_ratio", 4)
        if is_dinov2
        else config.get("intermediate_size", 3072) / width,
        "qkv_bias": config.get("qkv_bias", True),
        "act_layer": _ACTIVATIONS.get(activation := config.get("hidden_act", "gelu"), activation),
        "norm_eps": config.get("layer_norm_eps", 1e-6 if is_dinov2 else 1e-12),
    }
    name = "deit_base_distilled_patch16_224" if kind == "deit" else "vit_base_patch16_224"
    if is_dinov2:
        size, registers = _DINOV2_SIZES.get(width, "base"), config.get("num_register_tokens", 0)
        if config.get("use_swiglu_ffn"):
            hidden = (int(width * arguments["mlp_ratio"] * 2 / 3) + 7) // 8 * 8
            size, arguments["mlp_ratio"] = "giant", (2 * hidden + 0.5) / width
            del arguments["act_layer"]
        name = f"vit_{size}_patch14{'_reg4' * bool(registers)}_dinov2"
        arguments |= {"reg_tokens": registers} if registers else {}
    side = config.get("image_size", 224)
    # Transformers skips stored positions as it shrinks them, which costs small images accuracy.
    is_small = (wanted or side) < _USUAL_SIDE
    arguments["antialias_positions"] = is_small or kind == "dinov2_with_registers"
    return {
        "model": model_implied_by(weights) or name,
        "model_args": arguments,
        "image_size": side,
        **pixels,
    }
