"""A2XP's mixer: for each image, attention over the experts gives the prompt that it gets."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from fl_sim.models.prompts import Frame, PromptedNetwork
from fl_sim.models.speedups.class_token import pre_logits

PROJECTION_WIDTH = 512


@dataclass(frozen=True)
class Mixing:
    """The options of the mixer, from the `method-args` of A2XP."""

    weights: Literal["attention", "constant", "random"] = "attention"
    activation: Literal["tanh", "softmax", "none"] = "tanh"
    temperature: float = 1.0
    normalize: bool = True
    gain: float = 0.0
    """If not 0, the prompt's scale is learned, starting at this share of the experts' mean norm."""
    experts: int | None = None
    """How many of the experts are mixed."""


class MixedNetwork(PromptedNetwork):
    """A prompted network that can also add a mixture of its experts to each image."""

    def __init__(
        self, network: nn.Module, frame: Frame, experts: int, embedder: Any, mixing: Mixing
    ) -> None:
        super().__init__(network, frame, experts)
        self.mixing = mixing
        self.embedder: nn.Module = embedder
        self.image_projection = nn.Linear(embedder.num_features, PROJECTION_WIDTH)
        self.expert_projection = nn.Linear(embedder.num_features, PROJECTION_WIDTH)
        self.log_gain = nn.Parameter(torch.zeros(1)) if mixing.gain else None
        # The mixer trains the head as a change to the common one, which the experts still need.
        head: Any = self.get_classifier()
        self.head_change = nn.Linear(head.in_features, head.out_features)
        for parameter in self.head_change.parameters():
            nn.init.zeros_(parameter)

    def trained_in_mixing(self) -> list[object]:
        """List the modules and parameters that the mixer's phase trains."""
        attending = self.mixing.weights == "attention"
        projections = [self.image_projection, self.expert_projection] if attending else []
        return [*projections, self.head_change, self.log_gain]

    def forward(self, images: Tensor) -> Tensor:
        if self.route != "mixed":
            return super().forward(images)
        return self.classify_mixed(images, self.embed(images))

    def embed(self, images: Tensor) -> Tensor:
        embeddings: Tensor = self.embedder(images)
        return embeddings

    def classify_mixed(self, images: Tensor, embeddings: Tensor) -> Tensor:
        experts = self._mixed_experts()
        prompts = self.expert_weights(embeddings).float() @ self._normalized(experts)
        if self.log_gain is not None:
            start = self.mixing.gain * (experts.norm(dim=1).mean() if self.mixing.normalize else 1)
            prompts = prompts * start * self.log_gain.exp()
        features = pre_logits(self.network, images + self.frame(prompts))
        logits: Tensor = self.get_classifier()(features) + self.head_change(features)
        return logits

    def expert_weights(self, embeddings: Tensor) -> Tensor:
        """Return the mixing weights, shaped (images, experts)."""
        experts = self._normalized(self._mixed_experts())
        shape = (embeddings.shape[0], len(experts))
        if self.mixing.weights == "constant":
            return experts.new_full(shape, 1 / len(experts))
        if self.mixing.weights == "random":
            return torch.rand(shape, device=experts.device)
        keys = self.expert_projection(self.embedder(self.frame(experts)))
        scores: Tensor = self.image_projection(embeddings) @ keys.T / self.mixing.temperature
        if self.mixing.activation == "none":
            return scores
        return scores.tanh() if self.mixing.activation == "tanh" else scores.softmax(dim=1)

    def _mixed_experts(self) -> Tensor:
        return torch.stack(list(self.experts)[: self.mixing.experts])

    def _normalized(self, experts: Tensor) -> Tensor:
        return functional.normalize(experts, dim=1) if self.mixing.normalize else experts
