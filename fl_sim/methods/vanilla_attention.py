from dataclasses import dataclass

from torch import nn

from fl_sim.methods.base import Method
from fl_sim.models.layers import layer_names


@dataclass(frozen=True)
class VanillaAttention(Method):
    """Private attention layers and head: FedPerfix's baseline without prefixes."""

    def private(self, model: nn.Module) -> set[str]:
        return layer_names(model, "attention", "head")
