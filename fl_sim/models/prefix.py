"""FedPerfix's attention: an adapter reads the layer's input, and adds to its keys and values."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from timm.layers import Attention, apply_rot_embed_cat
from timm.models.eva import EvaAttention
from torch import Tensor, nn
from torch.nn import functional

from fl_sim.utils.errors import InputError

PrefixMode = Literal["add", "concat"]


class LeanAttention(Attention):
    """timm's attention with a cheaper split into queries, keys and values.

    timm's own split costs the backward pass one more copy. Its layer is converted in place, so that
    the tensors keep timm's names.
    """

    def forward(
        self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        if attn_mask is not None or is_causal:
            raise NotImplementedError("this attention takes no mask")
        query, key, value = self.qkv(x).chunk(3, dim=-1)
        return attend(self, x, query, key, value)


class WithPrefixes(nn.Module):
    """An attention layer with an adapter, whose output is the prefixes of its keys and values."""

    adapter: nn.Module
    prefix_scale: float
    prefix_mode: PrefixMode


class PrefixAttention(LeanAttention, WithPrefixes):
    """A plain ViT's attention, with prefixes."""


class RotaryPrefixAttention(EvaAttention, WithPrefixes):
    """The attention of DINOv3 and EVA, with prefixes. A key's prefix is rotated with that key."""

    def forward(
        self,
        x: Tensor,
        rope: Tensor | None = None,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if attn_mask is not None or is_causal:
            raise NotImplementedError("this attention takes no mask")
        layer: Any = self
        qkv = layer.qkv(x)
        if layer.q_bias is not None:
            qkv = qkv + torch.cat([layer.q_bias, layer.k_bias, layer.v_bias])

        def rotate(heads: Tensor) -> Tensor:
            if rope is None:
                return heads
            start = layer.num_prefix_tokens  # the class token and the registers have no position
            patches = apply_rot_embed_cat(heads[:, :, start:], rope, half=layer.rotate_half)
            return torch.cat([heads[:, :, :start], patches.type_as(heads)], dim=2)

        query, key, value = qkv.chunk(3, dim=-1)
        return attend(layer, x, query, key, value, rotate)


def attend(
    layer: Attention,
    x: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rotate: Callable[[Tensor], Tensor] = lambda heads: heads,
) -> Tensor:
    """Compute timm's attention from its projections on, with any prefixes of the layer."""

    def by_head(tokens: Tensor) -> Tensor:
        return torch.unflatten(tokens, -1, (layer.num_heads, -1)).transpose(1, 2)

    query = rotate(layer.q_norm(by_head(query)))
    key = rotate(layer.k_norm(by_head(key)))
    value = by_head(value)
    prefixes = layer.adapter(x) if isinstance(layer, WithPrefixes) else None
    if prefixes is not None:
        assert isinstance(layer, WithPrefixes)
        prefix_key, prefix_value = map(by_head, prefixes.chunk(2, dim=-1))
        prefix_key = rotate(prefix_key)
        scale = layer.prefix_scale
        if layer.prefix_mode == "add":
            key, value = key.add(prefix_key, alpha=scale), value.add(prefix_value, alpha=scale)
        else:
            key = torch.cat([scale * prefix_key, key], dim=2)
            value = torch.cat([scale * prefix_value, value], dim=2)
    dropout = layer.attn_drop.p if layer.training else 0.0
    mixed = functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout)
    output: Tensor = layer.proj_drop(layer.proj(layer.norm(mixed.transpose(1, 2).flatten(2))))
    return output


def is_plain(layer: nn.Module) -> bool:
    """Say whether `attend` computes what this layer does."""
    kinds = (Attention, LeanAttention, PrefixAttention)
    return type(layer) in kinds and getattr(layer, "gate", None) is None


def _is_rotary(layer: nn.Module) -> bool:
    """Say whether this is DINOv3's or EVA's attention, with one `qkv` layer."""
    is_known = type(layer) in (EvaAttention, RotaryPrefixAttention)
    return is_known and layer.qkv is not None and getattr(layer, "gate", None) is None


def last_attention_layers(model: nn.Module, depth: int | None, addition: str) -> list[Any]:
    """Return the last `depth` attention layers, or all. `addition` is named in the error."""
    layers = [module for module in model.modules() if is_plain(module) or _is_rotary(module)]
    if not layers:
        raise InputError(
            f"the model has no attention layers of a plain ViT to give {addition} to. "
            "Choose a ViT, such as vit_mini, or a method that needs no attention."
        )
    if depth is not None and depth > len(layers):
        raise InputError(f"depth = {depth}, but the model has {len(layers)} attention layers.")
    return layers[-(depth or len(layers)) :]


def add_prefixes(
    model: nn.Module,
    make_adapter: Callable[[int, int], nn.Module],
    scale: float,
    mode: PrefixMode,
    depth: int | None,
) -> nn.Module:
    """Give the last `depth` attention layers an adapter from their input to both prefixes."""
    for layer in last_attention_layers(model, depth, "prefixes"):
        layer.__class__ = RotaryPrefixAttention if _is_rotary(layer) else PrefixAttention
        layer.adapter = make_adapter(layer.qkv.in_features, 2 * layer.qkv.out_features // 3)
        layer.prefix_scale, layer.prefix_mode = scale, mode
    return model


def adapters(model: nn.Module) -> list[nn.Module]:
    return [module.adapter for module in model.modules() if isinstance(module, WithPrefixes)]
