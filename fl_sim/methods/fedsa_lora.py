from dataclasses import dataclass

from torch import nn

from fl_sim.methods.lora import Lora, factor_names
from fl_sim.models.layers import layer_names


@dataclass(frozen=True)
class FedSaLora(Lora):
    """A is averaged, and B and the head stay private (Guo et al., 2025)."""

    def private(self, model: nn.Module) -> set[str]:
        return factor_names(model, "b") | layer_names(model, "head")
