"""FedBN, which keeps normalization layers private."""

from dataclasses import dataclass

from torch import nn

from fl_sim.models.layers import layer_names
from fl_sim.training.method import SPEEDUPS, Method


@dataclass(frozen=True)
class FedBN(Method):
    """FedBN (Li et al., 2021): each client has its own normalization layers.

    Those layers are private, with their running statistics, and the rest is shared. In a ViT they
    are the LayerNorms.
    """

    allowed_speedups = SPEEDUPS
    segmentation = True
    supports_dp = True

    def private(self, model: nn.Module) -> set[str]:
        return layer_names(model, "norm")
