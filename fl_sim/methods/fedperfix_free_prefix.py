"""FedPerfix with a linear adapter."""

from dataclasses import dataclass
from typing import Literal

from torch import nn

from fl_sim.methods.fedperfix import PrefixMethod


@dataclass(frozen=True)
class FedPerfixFreePrefix(PrefixMethod):
    """The "vanilla prefix" ablation of FedPerfix (Sun et al., 2023).

    An adapter is one linear layer, with no bottleneck. As in FedPerfix, the adapters, the final
    norm and the head are private, and the rest is shared.
    """

    init: Literal["zero", "random"] = "zero"

    def adapter(self, width: int, prefixes_width: int) -> nn.Module:
        layer = nn.Linear(width, prefixes_width)
        if self.init == "zero":
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)
        return layer
