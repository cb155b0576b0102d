"""Prefix and frame experts, and the frozen network that mixes them with near-equal weights."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fl_sim.models.layers import classifier
from fl_sim.models.prefix import add_prefixes, last_attention_layers
from fl_sim.models.prompts import Frame, FrozenNetwork
from fl_sim.models.segmentation import SegmentationViT
from fl_sim.models.speedups.class_token import pre_logits
from fl_sim.utils.errors import InputError

# The mixing weights, and each layer's stacked expert tensors, during a forward pass. timm's blocks
# pass on nothing but tokens, and an attribute would be shared by a host program's threads.
_active_experts: ContextVar[tuple[Tensor, list[tuple[Tensor, ...]]] | None] = ContextVar(
    "mixed prefixes", default=None
)


class Prefixes(nn.Module):
    """Experts that each have a FedPerfix adapter for every attention layer, stacked by layer."""

    def __init__(self, network: nn.Module, hidden: int, scale: float, depth: int | None) -> None:
        super().__init__()
        layers = last_attention_layers(network, depth, "prefixes")
        if len({layer.qkv.weight.shape for layer in layers}) > 1:
            raise InputError("prefix experts need attention layers of one width. Lower `depth`.")
        qkv = layers[0].qkv
        self.layers, self.hidden = len(layers), hidden
        self.width, self.prefixes_width = qkv.in_features, 2 * qkv.out_features // 3
        layer_indices = iter(range(len(layers)))
        add_prefixes(network, lambda *_: _MixedAdapter(next(layer_indices)), scale, "add", depth)

    def new_expert(self) -> nn.ParameterDict:
        """Create an expert that changes nothing: W_up is zero, and W_down is as in nn.Linear."""
        bound = self.width**-0.5
        tensors = {
            "down": torch.empty(self.layers, self.hidden, self.width).uniform_(-bound, bound),
            "down_bias": torch.empty(self.layers, self.hidden).uniform_(-bound, bound),
            "up": torch.zeros(self.layers, self.hidden, self.prefixes_width),
            "up_bias": torch.zeros(self.layers, self.prefixes_width),
        }
        return nn.ParameterDict({name: nn.Parameter(tensor) for name, tensor in tensors.items()})

    def forward(
        self, network: nn.Module, images: Tensor, experts: list[Any], weights: Tensor
    ) -> Tensor:
        parts = [
            torch.stack([expert[name] for expert in experts], dim=1).unbind()
            for name in ("down", "down_bias", "up", "up_bias")
        ]
        token = _active_experts.set((weights, list(zip(*parts, strict=True))))
        try:
            return pre_logits(network, images)
        finally:
            _active_experts.reset(token)


class _MixedAdapter(nn.Module):
    """The weighted sum of the experts' prefixes, in two matrix products for any number of them."""

    def __init__(self, layer: int) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor | None:
        active = _active_experts.get()
        if active is None:
            return None
        weights, by_layer = active
        down, down_bias, up, up_bias = by_layer[self.layer]
        hidden = functional.linear(x, down.flatten(0, 1), down_bias.flatten()).tanh()
        per_hidden_unit = weights.to(hidden.dtype).repeat_interleave(down.shape[1], dim=1)
        prefixes: Tensor = (hidden * per_hidden_unit[:, None]) @ up.flatten(0, 1)
        return prefixes + (weights @ up_bias)[:, None]


class Frames(nn.Module):
    """Experts that are each a frame of pixels, which is added to the normalized image."""

    def __init__(self, image_size: int, width: int | None) -> None:
        super().__init__()
        self.frame = Frame(image_size, width)

    def new_expert(self) -> nn.ParameterDict:
        return nn.ParameterDict({"frame": nn.Parameter(torch.zeros(len(self.frame.border)))})

    def forward(
        self, network: nn.Module, images: Tensor, experts: list[Any], weights: Tensor
    ) -> Tensor:
        frames = torch.stack([expert["frame"] for expert in experts])
        return pre_logits(network, images + self.frame((weights @ frames).float()))


class Keys(nn.Module):
    """The mixer's attention key for each expert. They start at zero, so weights start equal."""

    def __init__(self, experts: int, width: int, temperature: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(experts, width))
        self.bias = nn.Parameter(torch.zeros(experts))
        self.temperature = temperature

    def forward(self, features: Tensor) -> Tensor:
        """Score the experts. Bounding the keys' L2 norm keeps any image from saturating tanh."""
        width = features.shape[1]
        queries = functional.normalize(features.float(), dim=1) / width**0.5
        norms = (1 + self.bias.square() + self.weight.square().mean(dim=1)).sqrt()
        scores: Tensor = (queries @ self.weight.T + self.bias) / (norms * self.temperature)
        return scores


def query_width(network: nn.Module) -> int:
    """Count the features from which the mixer weighs the experts."""
    if isinstance(network, SegmentationViT):
        return int(network.embed_dim)
    return classifier(network).get_parameter("weight").shape[1]


class ExpertMixture(FrozenNetwork):
    """A frozen network that applies a weighted mixture of experts to each image.

    Without keys the weights are equal, and an image needs no first pass to compute its query.
    """

    def __init__(
        self, network: nn.Module, kind: Prefixes | Frames, experts: int, keys: Keys | None
    ) -> None:
        super().__init__(network)
        self.kind = kind
        self.keys = keys
        self.experts = nn.ModuleList(kind.new_expert() for _ in range(experts))

    def forward(self, images: Tensor) -> Tensor:
        if self.route == "plain":
            features = pre_logits(self.network, images)
        elif self.route == "mixed":
            return self.classify_mixed(images, self.expert_weights(self.embed(images)))
        else:
            selected = [self.experts[self.route]]
            features = self.kind(
                self.network, images, selected, images.new_ones(images.shape[0], 1)
            )
        logits: Tensor = self.get_classifier()(features)
        return logits

    def embed(self, images: Tensor) -> Tensor:
        if self.keys is None:
            return images.new_empty(images.shape[0], 0)
        with torch.no_grad():
            if isinstance(self.network, SegmentationViT):
                return self.network.summary(images)
            return pre_logits(self.network, images)

    def expert_weights(self, embeddings: Tensor, visible: Tensor | None = None) -> Tensor:
        """Give each visible expert the weight (1 + tanh(score)) / the number that are visible.

        The result is shaped (images, experts), as `visible` is.
        """
        if visible is None:
            visible = embeddings.new_ones(
                embeddings.shape[0], len(self.experts), dtype=torch.float32
            )
        equal = visible / visible.sum(dim=1, keepdim=True)
        if self.keys is None:
            return equal
        weights: Tensor = equal * (1 + self.keys(embeddings).tanh())
        return weights

    def classify_mixed(self, images: Tensor, weights: Tensor) -> Tensor:
        features = self.kind(self.network, images, list(self.experts), weights)
        logits: Tensor = self.get_classifier()(features)
        return logits
