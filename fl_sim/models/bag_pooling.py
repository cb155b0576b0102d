"""Pooling the outputs of a bag's images into the bag's logits.

A linear head commutes with a weighted mean. So the mean of the images' logits is the head's answer
for the mean of their features, and a network still takes one image at a time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fl_sim.models.layers import classifier
from fl_sim.utils.errors import InputError

_HIDDEN = 128


class AttentionHead(nn.Module):
    """A linear classifier, and gated attention (Ilse et al., 2018) on the same features.

    It gives each image its logits, and after them its attention score.
    """

    def __init__(self, classify: nn.Linear) -> None:
        super().__init__()
        # Attention follows the classifier, so a random one would lead it to arbitrary images.
        for parameter in classify.parameters():
            nn.init.zeros_(parameter)
        self.classify = classify
        self.content = nn.Linear(classify.in_features, _HIDDEN)
        self.gate = nn.Linear(classify.in_features, _HIDDEN)
        self.score = nn.Linear(_HIDDEN, 1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        score = self.score(self.content(features).tanh() * self.gate(features).sigmoid())
        return torch.cat([self.classify(features), score], dim=1)


def with_attention(network: Any) -> nn.Module:
    """Replace a network's linear classifier by an `AttentionHead`, in place."""
    head = classifier(network)
    if not isinstance(head, nn.Linear):
        raise InputError("pooling = attention needs a network that ends in a linear layer.")
    name = next(name for name, module in network.named_modules() if module is head)
    network.set_submodule(name, AttentionHead(head))
    converted: nn.Module = network
    return converted


def image_weights(outputs: Tensor, has_scores: bool) -> Tensor:
    """Give each image of one bag its share of the bag's prediction."""
    scores = outputs[:, -1] if has_scores else torch.zeros_like(outputs[:, 0])
    return scores.float().softmax(dim=0)


def pool(outputs: Tensor, sizes: Sequence[int], has_scores: bool) -> Tensor:
    """Turn the rows of consecutive bags, of the given sizes, into one row for each bag."""
    pooled = []
    for bag in outputs.float().split(list(sizes)):
        values = bag[:, :-1] if has_scores else bag
        pooled.append((image_weights(bag, has_scores)[:, None] * values).sum(dim=0))
    return torch.stack(pooled)
