from dataclasses import dataclass

from torch import nn

from fl_sim.methods.base import Method
from fl_sim.models.layers import layer_names


@dataclass(frozen=True)
class FedBN(Method):
    """Private normalization layers, statistics included; LayerNorm in a ViT (Li et al., 2021)."""

    def private(self, model: nn.Module) -> set[str]:
        return layer_names(model, "norm")
