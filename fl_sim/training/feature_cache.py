"""Features of a fixed network, which are computed once for each image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn

from fl_sim.io.tensors import checksum
from fl_sim.models.layers import classifier
from fl_sim.models.segmentation import SegmentationViT
from fl_sim.models.speedups.class_token import final_tokens, pre_logits, tokens_before
from fl_sim.utils.seeds import digest

if TYPE_CHECKING:
    from fl_sim.training.data_loader import BatchLoader


@dataclass(frozen=True)
class FeatureCache:
    """A model split in two: a fixed function of the image, and the part that may be trained."""

    embed: Callable[[Tensor], Tensor]
    """The fixed part, which maps images to embeddings."""
    finish: Callable[[Callable[[], Tensor], Tensor], Tensor]
    """The rest, which maps a function that loads the images, and their embeddings, to logits."""
    key: str = ""
    """A name for `embed`. With one, embeddings are kept on disk for later rounds and runs."""
    extra_columns: Callable[["BatchLoader"], np.ndarray] | None = None
    """Columns to append to each image's embedding, with what its pixels do not tell."""
    token_bytes: int = 0
    """If the embeddings are all of an image's tokens, their size. They are then read by batch."""


def weights_key(network: nn.Module, names: set[str] | None = None) -> str:
    """Hash a network's structure and its tensors, or only those that are named."""
    state = {
        name: tensor.cpu().numpy()
        for name, tensor in network.state_dict().items()
        if names is None or name in names
    }
    return digest(checksum(state), repr(network))


def cache_backbone(network: nn.Module, key: str = "") -> FeatureCache:
    """Split a timm network before its classifier, to train or evaluate the classifier alone."""
    if isinstance(network, SegmentationViT):
        return cache_tokens(network, len(network.blocks), key)
    return FeatureCache(
        embed=lambda images: pre_logits(network, images),
        finish=lambda _, features: classifier(network)(features),
        key=key,
    )


def cache_tokens(vit: Any, block: int, key: str) -> FeatureCache:
    """Split a ViT before one of its blocks, to train or evaluate only the blocks from there on."""
    tokens = vit.patch_embed.num_patches + vit.num_prefix_tokens
    if isinstance(vit, SegmentationViT):
        return FeatureCache(
            embed=lambda images: vit.tokens_before(images, block),
            finish=lambda images, kept: vit.head(vit.features_from(images(), kept, block)),
            key=digest(key, "tokens", vit.kept_before(block)),
            token_bytes=4 * tokens * vit.embed_dim * len(vit.kept_before(block)),
        )
    return FeatureCache(
        embed=lambda images: tokens_before(vit, images, block),
        finish=lambda _, x: vit.forward_head(final_tokens(vit, x, block)),
        key=digest(key, "tokens", block),
        token_bytes=4 * tokens * vit.embed_dim,
    )
