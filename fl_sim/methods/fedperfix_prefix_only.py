"""FedPerfix's adapters, shared on a frozen backbone."""

from dataclasses import dataclass

from torch import nn

from fl_sim.methods.fedperfix import FedPerfix
from fl_sim.models.layers import layer_names, names_of
from fl_sim.models.prefix import adapters


@dataclass(frozen=True)
class FedPerfixPrefixOnly(FedPerfix):
    """A variant of FedPerfix that needs little bandwidth.

    Only the adapters are shared. The final norm and the head are private, and the rest is frozen.
    """

    shares_only_backbone = False

    def private(self, model: nn.Module) -> set[str]:
        return layer_names(model, "final-norm", "head")

    def frozen(self, model: nn.Module) -> set[str]:
        return set(model.state_dict()) - names_of(model, adapters(model)) - self.private(model)
