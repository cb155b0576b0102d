"""A ViT classifies from its class token alone, so its last block need not update the others."""

from typing import Any

import torch
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from fl_sim.models.onednn import linear
from fl_sim.models.prefix import attend, is_plain


class ClassTokenViT(VisionTransformer):
    def forward(
        self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        logits: Tensor = self.head(pre_logits(self, x))
        return logits

    def class_token(self, images: Tensor) -> Tensor:
        x = self.norm_pre(self.patch_drop(self._pos_embed(self.patch_embed(images))))
        *earlier, last = self.blocks
        for block in earlier:
            x = block(x)
        token: Tensor = self.norm(_first_token_of(last, x))
        return token


def _first_token_of(block: Any, x: Tensor) -> Tensor:
    normed, qkv = block.norm1(x), block.attn.qkv
    sizes = [qkv.out_features // 3, 2 * qkv.out_features // 3]
    weights = qkv.weight.split(sizes)
    biases = (None, None) if qkv.bias is None else qkv.bias.split(sizes)
    query = functional.linear(normed[:, :1], weights[0], biases[0])
    key, value = linear(normed, weights[1], biases[1]).chunk(2, dim=-1)
    x = x[:, :1] + block.drop_path1(block.ls1(attend(block.attn, normed, query, key, value)))
    change: Tensor = block.drop_path2(block.ls2(block.mlp(block.norm2(x))))
    return torch.add(x, change)


def use_class_token(model: nn.Module) -> None:
    """Convert, in place, each ViT in `model` whose result it leaves unchanged."""
    for vit in model.modules():
        if type(vit) is VisionTransformer and vit.global_pool == "token" and len(vit.blocks):
            last = vit.blocks[-1]
            if type(last) is Block and is_plain(last.attn):
                vit.__class__ = ClassTokenViT


def pre_logits(network: Any, images: Tensor) -> Tensor:
    """What a timm network's classifier receives."""
    shortened = isinstance(network, ClassTokenViT)
    tokens = network.class_token(images) if shortened else network.forward_features(images)
    features: Tensor = network.forward_head(tokens, pre_logits=True)
    return features
