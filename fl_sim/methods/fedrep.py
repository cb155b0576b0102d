"""FedRep, which keeps the head private."""

from dataclasses import dataclass

from torch import nn

from fl_sim.models.layers import body_names, layer_names
from fl_sim.settings.fields import Settings
from fl_sim.settings.values import Count
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.trainer import Trainer


@dataclass(frozen=True)
class FedRep(Method):
    """FedRep (Collins et al., 2021): a client trains its head first, and then the body.

    The head is private, and the body is shared.
    """

    head_epochs: Count = 1
    joint: bool = False
    """Whether to train both parts at once, as the FedPerfix paper's baseline does."""

    allowed_speedups = SPEEDUPS
    segmentation = True
    shares_only_backbone = True
    supports_dp = True

    def private(self, model: nn.Module) -> set[str]:
        return layer_names(model, "head")

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        if self.joint:
            trainer.fit(model)
        else:
            trainer.fit(model, only=layer_names(model, "head"), epochs=self.head_epochs)
            trainer.fit(model, only=body_names(model))

    def epochs_per_round(self, settings: Settings) -> int:
        return settings.local_epochs + (0 if self.joint else self.head_epochs)
