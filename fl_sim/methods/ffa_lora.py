from dataclasses import dataclass

from torch import nn

from fl_sim.methods.lora import Lora, factor_names


@dataclass(frozen=True)
class FfaLora(Lora):
    """A stays at its common random start, so the mean of the Bs is exact (Sun et al., 2024)."""

    def frozen(self, model: nn.Module) -> set[str]:
        return super().frozen(model) | factor_names(model, "a")
