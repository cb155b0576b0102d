"""Ditto, which trains a personal model beside the shared one."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import nn

from fl_sim.models.layers import add_personal_copy, names_of, overwrite, personal_copy
from fl_sim.settings.values import Real
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.penalties import proximal
from fl_sim.training.trainer import Trainer


@dataclass(frozen=True)
class Ditto(Method):
    """Ditto (Li et al., 2021): a personal model that is pulled toward the shared one.

    The shared model trains as in FedAvg. A full copy is private, and is the one that is evaluated.
    Its loss adds pull/2 times its squared distance from the weights that the client received.
    """

    pull: Annotated[Real, Field(ge=0)] = 0.1
    """The strength of the penalty, which is the paper's lambda."""

    allowed_speedups = SPEEDUPS
    segmentation = True

    def build(self, model: nn.Module) -> nn.Module:
        return add_personal_copy(model)

    def private(self, model: nn.Module) -> set[str]:
        return names_of(model, [personal_copy(model)])

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        personal = personal_copy(model)
        penalty = proximal(personal, model, self.pull)
        # The copy's own keys are the names that the shared tensors have in `model`.
        trainer.fit(model, only=personal.state_dict().keys())
        trainer.fit(personal, penalty=penalty)

    def personalize(self, model: nn.Module, trainer: Trainer) -> None:
        overwrite(model, personal_copy(model).state_dict())
