"""Renaming the tensors of Transformers' vision models to timm's names."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

StateDict = dict[str, Tensor]
Renames = Sequence[tuple[str, str]]

_VIT_KEY = "embeddings.cls_token"
_CLIP_KEY = "embeddings.patch_embedding.weight"
_DINOV3_KEY = "embeddings.patch_embeddings.weight"
IDENTIFYING_KEYS = (_VIT_KEY, _CLIP_KEY)
"""A file of Transformers has one of these names, after the prefix of its vision model."""

_VIT = (
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.distillation_token", "dist_token"),
    (r"^embeddings\.", ""),
    (r"mlp\.weights_in", "mlp.fc1"),
    (r"mlp\.weights_out", "mlp.fc2"),
    (r"^encoder\.layer\.", "blocks."),
    (r"^layernorm\.", "norm."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"attention\.attention\.", "attn."),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
)
_PROJECTIONS = (
    (r"attn\.q_proj", "attn.query"),
    (r"attn\.k_proj", "attn.key"),
    (r"attn\.v_proj", "attn.value"),
    (r"attn\.(o|out)_proj", "attn.proj"),
)
_CLIP = (
    (r"^embeddings\.class_embedding", "cls_token"),
    (r"^embeddings\.patch_embedding", "patch_embed.proj"),
    (r"^embeddings\.position_embedding\.weight", "pos_embed"),
    (r"^pre_layrnorm", "norm_pre"),
    (r"^post_layernorm", "norm"),
    (r"^encoder\.layers\.", "blocks."),
    (r"layer_norm(\d)", r"norm\1"),
    (r"self_attn\.", "attn."),
    *_PROJECTIONS,
    # SigLIP pools its tokens by attention, in what Transformers calls its head.
    (r"^head\.probe", "attn_pool.latent"),
    (r"^head\.attention\.out_proj", "attn_pool.proj"),
    (r"^head\.attention\.in_proj_", "attn_pool.qkv."),
    (r"^head\.layernorm", "attn_pool.norm"),
    (r"^head\.mlp", "attn_pool.mlp"),
)
_DINOV3 = (
    (r"^embeddings\.patch_embeddings", "patch_embed.proj"),
    (r"^embeddings\.register_tokens", "reg_token"),
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^(model\.)?layer\.", "blocks."),
    (r"\.attention\.", ".attn."),
    *_PROJECTIONS,
    (r"attn\.query\.bias", "attn.q_bias"),
    (r"attn\.value\.bias", "attn.v_bias"),
    (r"layer_scale(\d)\.lambda1", r"gamma_\1"),
    (r"mlp\.down_proj", "mlp.fc2"),
    (r"mlp\.gate_proj", "mlp.fc1_g"),
)
_UNUSED = (
    "classifier.",
    "pooler.",
    "visual_projection.",
    "embeddings.position_ids",
    "embeddings.mask_token",
)


def to_timm_names(stored: StateDict) -> StateDict:
    """Convert a vision model's tensors if they are Transformers', or else return them unchanged."""
    if _DINOV3_KEY in stored:
        return _from_dinov3(stored)
    if _VIT_KEY in stored:
        return _join_projections(_renamed(stored, _VIT))
    if _CLIP_KEY in stored:
        return _from_clip(stored)
    return stored


def _from_dinov3(stored: StateDict) -> StateDict:
    is_gated = any("gate_proj" in name for name in stored)
    first_layer = (r"mlp\.up_proj", "mlp.fc1_x" if is_gated else "mlp.fc1")
    renamed = _join_projections(_renamed(stored, (*_DINOV3, first_layer)))
    # A model without registers still stores them, as an empty tensor.
    return {name: tensor for name, tensor in renamed.items() if tensor.numel()}


def _from_clip(stored: StateDict) -> StateDict:
    """Convert CLIP or SigLIP, whose tokens are stored without timm's leading axes."""
    renamed = _join_projections(_renamed(stored, _CLIP))
    for name in renamed.keys() & {"cls_token", "pos_embed"}:
        width = renamed[name].shape[-1]
        renamed[name] = renamed[name].reshape(1, -1, width)
    for kind in ("weight", "bias"):
        joined = renamed.pop(f"attn_pool.qkv.{kind}", None)
        if joined is not None:
            width = len(joined) // 3
            renamed[f"attn_pool.q.{kind}"] = joined[:width]
            renamed[f"attn_pool.kv.{kind}"] = joined[width:]
    return renamed


def _renamed(stored: StateDict, renames: Renames) -> StateDict:
    renamed = {}
    for name, tensor in stored.items():
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        if not name.startswith(_UNUSED):
            renamed[name] = tensor
    return renamed


def _join_projections(tensors: StateDict) -> StateDict:
    """Join each layer's query, key and value projections into timm's `qkv`."""
    joined = dict(tensors)
    for query in [name for name in tensors if ".attn.query." in name]:
        parts = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(part in joined for part in parts):
            joined[query.replace("query", "qkv")] = torch.cat([joined.pop(part) for part in parts])
    return joined
