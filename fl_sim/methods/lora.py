"""Federated LoRA."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field
from torch import nn

from fl_sim.models.layers import body_names, names_of
from fl_sim.models.lora import add_lora, lora_layers, remove_lora
from fl_sim.settings.values import Count, Positive
from fl_sim.training.method import SPEEDUPS, Method


@dataclass(frozen=True)
class Lora(Method):
    """LoRA (Hu et al., 2022): a frozen ViT learns low-rank changes B A to its queries and values.

    A, B and the head are shared, and nothing is private.
    """

    rank: Annotated[Count, Field(le=65536)] = 8
    alpha: Positive = 16.0
    """The change B A is multiplied by alpha / rank."""
    depth: Count | None = None
    """How many of the last attention layers are adapted. By default, all are."""

    allowed_speedups = SPEEDUPS
    segmentation = True
    supports_dp = True

    def build(self, model: nn.Module) -> nn.Module:
        return add_lora(model, self.rank, self.alpha, self.depth)

    def frozen(self, model: nn.Module) -> set[str]:
        return body_names(model) - factor_names(model, "a") - factor_names(model, "b")

    def merged_tensors(self, model: nn.Module) -> dict[str, np.ndarray]:
        return {
            f"{name}.weight": layer.merged_weight().detach().cpu().numpy()
            for name, layer in lora_layers(model).items()
        }

    def prepare_export(self, model: nn.Module) -> None:
        remove_lora(model)


def factor_names(model: nn.Module, factor: str) -> set[str]:
    """Name the tensors of the factor "a" or "b" in every LoRA layer."""
    factors = [getattr(layer, f"lora_{factor}") for layer in lora_layers(model).values()]
    return names_of(model, factors)
