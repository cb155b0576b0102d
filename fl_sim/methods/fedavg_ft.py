"""FedAvg with local fine-tuning."""

from dataclasses import dataclass
from typing import Literal

from torch import nn

from fl_sim.models.layers import layer_names
from fl_sim.settings.values import Count
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.trainer import Trainer


@dataclass(frozen=True)
class FedAvgFineTuned(Method):
    """FedAvg, evaluated after each client fine-tunes a copy on its training images.

    Everything is shared. The fine-tuned copy is discarded after each evaluation.
    """

    finetune: Literal["head", "all"] = "all"
    finetune_epochs: Count = 1
    finetune_steps: Count | None = None
    """A number of batches, which overrides `finetune_epochs` if it is given."""

    allowed_speedups = SPEEDUPS
    supports_dp = True

    def personalize(self, model: nn.Module, trainer: Trainer) -> None:
        names = layer_names(model, "head") if self.finetune == "head" else set(model.state_dict())
        trainer.fit(model, only=names, epochs=self.finetune_epochs, steps=self.finetune_steps)
