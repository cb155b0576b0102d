"""FedSA-LoRA, which shares one of LoRA's two factors."""

from dataclasses import dataclass

from torch import nn

from fl_sim.methods.lora import Lora, factor_names
from fl_sim.models.layers import layer_names


@dataclass(frozen=True)
class FedSaLora(Lora):
    """FedSA-LoRA (Guo et al., 2025): LoRA in which only the factor A is shared.

    B and the head are private, and the backbone is frozen.
    """

    def private(self, model: nn.Module) -> set[str]:
        return factor_names(model, "b") | layer_names(model, "head")
