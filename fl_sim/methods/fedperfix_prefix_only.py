from dataclasses import dataclass

from torch import nn

from fl_sim.methods.fedperfix import FedPerfix
from fl_sim.models.layers import layer_names, names_of
from fl_sim.models.prefix import adapters


@dataclass(frozen=True)
class FedPerfixPrefixOnly(FedPerfix):
    """FedPerfix's converse, for little bandwidth: a frozen backbone, and only adapters averaged."""

    def private(self, model: nn.Module) -> set[str]:
        return layer_names(model, "final-norm", "head")

    def frozen(self, model: nn.Module) -> set[str]:
        return set(model.state_dict()) - names_of(model, adapters(model)) - self.private(model)
