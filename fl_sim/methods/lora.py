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
    """A frozen ViT with low-rank changes B A, averaged with the head (Hu et al., 2022)."""

    rank: Annotated[Count, Field(le=65536)] = 8
    alpha: Positive = 16.0
    depth: Count | None = None

    allowed_speedups = SPEEDUPS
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
    return names_of(model, [getattr(one, f"lora_{factor}") for one in lora_layers(model).values()])
