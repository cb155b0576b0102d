"""FFA-LoRA, which freezes one of LoRA's two factors."""

from dataclasses import dataclass

from torch import nn

from fl_sim.methods.lora import Lora, factor_names


@dataclass(frozen=True)
class FfaLora(Lora):
    """FFA-LoRA (Sun et al., 2024): LoRA in which the factor A keeps its common random start.

    B and the head are shared, and nothing is private. With A frozen, averaging B averages B A.
    """

    def frozen(self, model: nn.Module) -> set[str]:
        return super().frozen(model) | factor_names(model, "a")
