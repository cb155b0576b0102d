"""FedProx, which limits the clients' drift with a penalty."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import nn

from fl_sim.settings.values import Real
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.penalties import proximal
from fl_sim.training.trainer import Trainer


@dataclass(frozen=True)
class FedProx(Method):
    """FedProx (Li et al., 2020): FedAvg, with each client held near the weights that it received.

    Everything is shared. The loss adds mu/2 times the squared distance from those weights.
    """

    mu: Annotated[Real, Field(ge=0)] = 0.01

    allowed_speedups = SPEEDUPS
    segmentation = True
    supports_dp = True
    supports_attention = True

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        trainer.fit(model, penalty=proximal(model, model, self.mu))
