"""FedPerfix's attention: an adapter reads the layer's input, and adds to its keys and values."""

from collections.abc import Callable
from typing import Literal

import torch
from timm.layers import Attention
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


class PrefixAttention(LeanAttention):
    """Attention with an adapter, whose output is the prefixes of the keys and the values."""

    adapter: nn.Module
    prefix_scale: float
    prefix_mode: PrefixMode


def attend(layer: Attention, x: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute timm's attention from its projections on, with any prefixes of the layer."""

    def by_head(tokens: Tensor) -> Tensor:
        return torch.unflatten(tokens, -1, (layer.num_heads, -1)).transpose(1, 2)

    query, key, value = layer.q_norm(by_head(query)), layer.k_norm(by_head(key)), by_head(value)
    prefixes = layer.adapter(x) if isinstance(layer, PrefixAttention) else None
    if prefixes is not None:
        assert isinstance(layer, PrefixAttention)
        prefix_key, prefix_value = map(by_head, prefixes.chunk(2, dim=-1))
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


def last_attention_layers(model: nn.Module, depth: int | None, addition: str) -> list[Attention]:
    """Return the last `depth` attention layers, or all. `addition` is named in the error."""
    layers = [
        module for module in model.modules() if isinstance(module, Attention) and is_plain(module)
    ]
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
        layer.__class__ = PrefixAttention
        assert isinstance(layer, PrefixAttention)
        layer.adapter = make_adapter(layer.qkv.in_features, 2 * layer.qkv.out_features // 3)
        layer.prefix_scale, layer.prefix_mode = scale, mode
    return model


def adapters(model: nn.Module) -> list[nn.Module]:
    return [module.adapter for module in model.modules() if isinstance(module, PrefixAttention)]
