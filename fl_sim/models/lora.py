"""LoRA on a ViT's queries and values: W becomes W + scale B A."""

import math
from collections.abc import Callable

import torch
from timm.models.eva import EvaAttention
from torch import Tensor, nn
from torch.nn import functional

from fl_sim.models.prefix import last_attention_layers


class LoraLinear(nn.Linear):
    """A `qkv` layer with LoRA. timm's is converted in place, so its tensors keep their names."""

    lora_a: nn.Parameter
    """The factors A of the queries and of the values, shaped (2, rank, width)."""
    lora_b: nn.Parameter
    """The factors B, shaped (2, width, rank)."""
    scale: float
    product: Callable[[Tensor, Tensor, Tensor | None], Tensor] = staticmethod(functional.linear)

    def forward(self, input: Tensor) -> Tensor:
        # Apply the factors in turn, so that no gradient as large as W is ever computed.
        low = functional.linear(input, self.lora_a.flatten(0, 1))
        return self.product(input, self.weight, self.bias) + functional.linear(low, self._up())

    def merged_weight(self) -> Tensor:
        return self.weight + self._up() @ self.lora_a.flatten(0, 1)

    def _up(self) -> Tensor:
        """Join both scaled Bs into one matrix, with zeros in the keys' rows."""
        query, value = self.scale * self.lora_b
        zeros = torch.zeros_like(self.lora_b[0])
        return torch.cat(
            [torch.cat([query, zeros, zeros]), torch.cat([zeros, zeros, value])], dim=1
        )


def add_lora(model: nn.Module, rank: int, alpha: float, depth: int | None) -> nn.Module:
    for attention in last_attention_layers(model, depth, "LoRA"):
        if isinstance(attention, EvaAttention):  # or it would read the weight, and skip `forward`
            attention.qkv_bias_separate = True
        layer = attention.qkv
        layer.__class__ = LoraLinear
        assert isinstance(layer, LoraLinear)
        bound = 1 / math.sqrt(layer.in_features)  # as PyTorch starts a linear layer
        layer.lora_a = nn.Parameter(torch.empty(2, rank, layer.in_features).uniform_(-bound, bound))
        layer.lora_b = nn.Parameter(torch.zeros(2, layer.out_features // 3, rank))
        layer.scale = alpha / rank
    return model


def lora_layers(model: nn.Module) -> dict[str, LoraLinear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLinear)}


def remove_lora(model: nn.Module) -> None:
    for layer in lora_layers(model).values():
        del layer.lora_a, layer.lora_b
        layer.__class__ = nn.Linear  # type: ignore[assignment]
