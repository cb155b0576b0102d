from dataclasses import dataclass
from typing import Literal

from torch import nn

from fl_sim.methods.fedperfix import PrefixMethod


@dataclass(frozen=True)
class FedPerfixFreePrefix(PrefixMethod):
    """FedPerfix's "vanilla prefix" ablation: one linear layer, with no bottleneck."""

    init: Literal["zero", "random"] = "zero"

    def adapter(self, width: int, prefixes_width: int) -> nn.Module:
        layer = nn.Linear(width, prefixes_width)
        if self.init == "zero":
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)
        return layer
