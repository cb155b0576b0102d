"""Personalized attention layers, without prefixes."""

from dataclasses import dataclass

from torch import nn

from fl_sim.models.layers import layer_names
from fl_sim.training.method import SPEEDUPS, Method


@dataclass(frozen=True)
class VanillaAttention(Method):
    """The baseline without prefixes in FedPerfix (Sun et al., 2023).

    The attention layers and the head are private, and the rest is shared.
    """

    allowed_speedups = SPEEDUPS
    supports_dp = True

    def private(self, model: nn.Module) -> set[str]:
        return layer_names(model, "attention", "head")
