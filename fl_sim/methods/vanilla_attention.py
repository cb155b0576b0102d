from dataclasses import dataclass

from torch import nn

from fl_sim.models.layers import layer_names
from fl_sim.training.method import SPEEDUPS, Method


@dataclass(frozen=True)
class VanillaAttention(Method):
    """Private attention layers and head: FedPerfix's baseline without prefixes."""

    allowed_speedups = SPEEDUPS
    supports_dp = True

    def private(self, model: nn.Module) -> set[str]:
        return layer_names(model, "attention", "head")
