"""Virchow's pooling of a ViT's tokens: the class token, joined to the mean of the patches."""

from typing import Any

import torch
from timm.layers import trunc_normal_
from timm.models import VisionTransformer
from torch import Tensor, nn

TOKEN_AND_MEAN = "token_avg"
"""The value of the model argument `global_pool` that asks for it."""


class TokenAndMean(nn.Module):
    """A pooling layer whose output is twice as wide as a token. Registers are left out."""

    def __init__(self, prefix_tokens: int) -> None:
        super().__init__()
        self.prefix_tokens = prefix_tokens

    def forward(self, tokens: Tensor) -> Tensor:
        patches = tokens[:, self.prefix_tokens :]
        return torch.cat([tokens[:, 0], patches.mean(dim=1)], dim=1)


def use_token_and_mean(network: Any) -> None:
    """Give this pooling, and a head that fits it, to a timm ViT that pools its class token."""
    if not isinstance(network, VisionTransformer):
        raise TypeError(f"global_pool={TOKEN_AND_MEAN} is for a plain ViT")
    vit: Any = network
    vit.global_pool = TOKEN_AND_MEAN
    vit.attn_pool = TokenAndMean(vit.num_prefix_tokens)  # timm calls this in place of its own
    vit.pool_include_prefix = True
    vit.head_hidden_size = 2 * vit.embed_dim
    if vit.num_classes:
        vit.head = nn.Linear(vit.head_hidden_size, vit.num_classes)
        trunc_normal_(vit.head.weight, std=0.02)
        nn.init.zeros_(vit.head.bias)
