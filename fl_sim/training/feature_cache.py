"""Features of a fixed network, which are computed once for each image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor, nn

from fl_sim.io.tensors import checksum
from fl_sim.models.layers import classifier
from fl_sim.models.speedups.class_token import pre_logits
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
    return FeatureCache(
        embed=lambda images: pre_logits(network, images),
        finish=lambda _, features: classifier(network)(features),
        key=key,
    )
