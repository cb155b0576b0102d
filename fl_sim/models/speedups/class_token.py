"""A ViT that skips work: its last block updates only the class token, which the head reads."""

from typing import Any

import torch
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from fl_sim.models.layers import HAS_DP_HOOKS
from fl_sim.models.lora import LoraLinear
from fl_sim.models.prefix import PrefixAttention, attend, is_plain
from fl_sim.models.speedups.onednn import linear


class ClassTokenViT(VisionTransformer):
    """A timm ViT, converted in place, that computes only the class token in its last block."""

    def forward(
        self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        logits: Tensor = self.head(pre_logits(self, x))
        return logits

    def class_token(self, images: Tensor) -> Tensor:
        return final_tokens(self, tokens_before(self, images, block=0), block=0)


def can_be_split(model: nn.Module) -> bool:
    """Say whether `tokens_before` and `final_tokens` together compute a model's features."""
    has_private_method = hasattr(VisionTransformer, "_pos_embed")  # timm may drop it
    return has_private_method and type(model) in (VisionTransformer, ClassTokenViT)


def tokens_before(vit: Any, images: Tensor, block: int) -> Tensor:
    """Compute the tokens that enter one of a ViT's blocks."""
    x: Tensor = vit.norm_pre(vit.patch_drop(vit._pos_embed(vit.patch_embed(images))))  # noqa: SLF001
    for earlier in list(vit.blocks)[:block]:
        x = earlier(x)
    return x


def final_tokens(vit: Any, x: Tensor, block: int) -> Tensor:
    """Go on from the tokens that enter a block, to those that the ViT's head pools."""
    *earlier, last = list(vit.blocks)[block:]
    for layer in earlier:
        x = layer(x)
    x = _first_token_of(last, x) if isinstance(vit, ClassTokenViT) else last(x)
    tokens: Tensor = vit.norm(x)
    return tokens


def _first_token_of(block: Any, x: Tensor) -> Tensor:
    x = x[:, :1] + block.drop_path1(block.ls1(_attend_from_first(block.attn, block.norm1(x))))
    change: Tensor = block.drop_path2(block.ls2(block.mlp(block.norm2(x))))
    return torch.add(x, change)


def _attend_from_first(layer: Any, x: Tensor) -> Tensor:
    """Compute attention with the first token as the only query."""
    qkv = layer.qkv
    if hasattr(qkv, HAS_DP_HOOKS):
        queries, keys, values = qkv(x).chunk(3, dim=-1)
        return attend(layer, x, queries[:, :1], keys, values)
    sizes = [qkv.out_features // 3, 2 * qkv.out_features // 3]
    weight = qkv.merged_weight() if isinstance(qkv, LoraLinear) else qkv.weight
    query_weight, kv_weight = weight.split(sizes)
    query_bias, kv_bias = (None, None) if qkv.bias is None else qkv.bias.split(sizes)
    query = functional.linear(x[:, :1], query_weight, query_bias)
    linear_in_tokens = not isinstance(layer, PrefixAttention) and type(layer.k_norm) is nn.Identity
    if linear_in_tokens and not layer.attn_drop.p and not _is_launch_bound(x):
        return _attend_unprojected(layer, x, query, kv_weight, kv_bias)
    keys, values = linear(x, kv_weight, kv_bias).chunk(2, dim=-1)
    return attend(layer, x, query, keys, values)


def _is_launch_bound(x: Tensor) -> bool:
    """Say whether several small products cost more than one large one, as they do on a GPU."""
    return x.is_cuda


def _attend_unprojected(
    layer: Any, x: Tensor, query: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Attend without projecting the tokens to keys and values.

    For one query, q.(Kx) = (qK).x and sum(a Vx) = V sum(a x). The keys' bias moves all of a
    query's scores alike, so the softmax does not see it.
    """
    to_keys, to_values = weight.unflatten(0, (2, layer.num_heads, -1))
    by_head = (layer.scale * query).view(len(x), layer.num_heads, -1).transpose(0, 1)
    attention = ((by_head @ to_keys).transpose(0, 1) @ x.mT).softmax(dim=-1)
    mixed = ((attention @ x).transpose(0, 1) @ to_values.mT).transpose(0, 1).reshape_as(query)
    if bias is not None:
        mixed = mixed + bias.chunk(2)[1]
    output: Tensor = layer.proj_drop(layer.proj(layer.norm(mixed)))
    return output


def use_class_token(model: nn.Module) -> None:
    """Convert, in place, each ViT in `model` whose result it leaves unchanged."""
    for vit in model.modules():
        if not (isinstance(vit, VisionTransformer) and can_be_split(vit)):
            continue
        if vit.global_pool == "token" and len(vit.blocks):
            last = vit.blocks[-1]
            if type(last) is Block and is_plain(last.attn):
                vit.__class__ = ClassTokenViT


def pre_logits(network: Any, images: Tensor) -> Tensor:
    """Compute the features that a timm network's classifier receives."""
    shortened = isinstance(network, ClassTokenViT)
    tokens = network.class_token(images) if shortened else network.forward_features(images)
    features: Tensor = network.forward_head(tokens, pre_logits=True)
    return features
