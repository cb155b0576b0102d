"""Translating the config.json of a Transformers vision model into a timm network."""

from collections.abc import Callable
from typing import Any

from fl_sim.models.factory import mlp_ratio
from fl_sim.utils.errors import InputError

Config = dict[str, Any]
Network = tuple[str, dict[str, Any]]
"""A timm name and its `model-args`."""

_DINOV2_SIZES = {384: "small", 768: "base", 1024: "large"}
_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


def timm_equivalent(config: Config) -> Network | None:
    """Return the timm network that computes the same features, or None if none is known."""
    translate = _TRANSLATIONS.get(config["model_type"].removesuffix("_vision_model"))
    return translate(vision_config(config)) if translate else None


def vision_config(config: Config) -> Config:
    """Return the part of a configuration that describes the vision model."""
    part: Config = config.get("vision_config") or config
    return part


def _common(config: Config, patch_size: int, activation: str, norm_eps: float) -> dict[str, Any]:
    """Read the sizes that all the models have. The arguments are a model's own defaults."""
    width = config.get("hidden_size", 768)
    activation = config.get("hidden_act", activation)
    return {
        "embed_dim": width,
        "depth": config.get("num_hidden_layers", 12),
        "num_heads": config.get("num_attention_heads", 12),
        "patch_size": config.get("patch_size", patch_size),
        "mlp_ratio": mlp_ratio(config.get("intermediate_size", 3072), width),
        "qkv_bias": config.get("qkv_bias", True),
        "act_layer": _ACTIVATIONS.get(activation, activation),
        "norm_eps": config.get("layer_norm_eps", norm_eps),
    }


def _vit(config: Config) -> Network:
    return "vit_base_patch16_224", _common(config, 16, "gelu", 1e-12)


def _deit(config: Config) -> Network:
    return "deit_base_distilled_patch16_224", _common(config, 16, "gelu", 1e-12)


def _clip(config: Config) -> Network:
    return "vit_base_patch16_clip_224", _common(config, 32, "quick_gelu", 1e-5)


def _siglip(config: Config) -> Network:
    return "vit_base_patch16_siglip_224", _common(config, 16, "gelu_tanh", 1e-6)


def _dinov2(config: Config) -> Network:
    arguments = _common(config, 14, "gelu", 1e-6)
    arguments["mlp_ratio"] = config.get("mlp_ratio", 4)
    width = arguments["embed_dim"]
    size = _DINOV2_SIZES.get(width, "base")
    if config.get("use_swiglu_ffn"):
        size = "giant"
        hidden = (int(width * arguments["mlp_ratio"] * 2 / 3) + 7) // 8 * 8
        arguments["mlp_ratio"] = (2 * hidden + 0.5) / width
        del arguments["act_layer"]
    registers = config.get("num_register_tokens", 0)
    if not registers:
        return f"vit_{size}_patch14_dinov2", arguments
    arguments["reg_tokens"] = registers
    return f"vit_{size}_patch14_reg4_dinov2", arguments


def _dinov3(config: Config) -> Network:
    defaults = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    arguments = _common(defaults | config, 16, "gelu", 1e-5)
    is_gated = config.get("use_gated_mlp", False)
    activation = arguments.pop("act_layer")
    if activation != ("silu" if is_gated else "gelu"):
        raise InputError(f"timm has no DINOv3 whose MLP has the activation {activation}.")
    arguments |= {
        "qkv_bias": config.get("query_bias", True),
        "num_reg_tokens": config.get("num_register_tokens", 0),
        "rope_temperature": config.get("rope_theta", 100.0),
        "global_pool": "token",
    }
    if is_gated:
        return "vit_small_plus_patch16_dinov3", arguments | {"swiglu_align_to": 1}
    return "vit_base_patch16_dinov3", arguments


_TRANSLATIONS: dict[str, Callable[[Config], Network]] = {
    "vit": _vit,
    "vit_mae": _vit,
    "deit": _deit,
    "clip": _clip,
    "siglip": _siglip,
    "dinov2": _dinov2,
    "dinov2_with_registers": _dinov2,
    "dinov3_vit": _dinov3,
}
