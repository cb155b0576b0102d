from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from fl_sim.config import Real
from fl_sim.methods.base import Method
from fl_sim.methods.trainer import Trainer
from fl_sim.models.layers import add_twin, names_of, overwrite, twin


@dataclass(frozen=True)
class Ditto(Method):
    """A private model, pulled toward the shared one that the client received (Li et al., 2021)."""

    pull: Annotated[Real, Field(ge=0)] = 0.1
    """The paper's lambda."""

    def build(self, model: nn.Module) -> nn.Module:
        return add_twin(model)

    def private(self, model: nn.Module) -> set[str]:
        return names_of(model, [twin(model)])

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        personal = dict(twin(model).named_parameters())
        received = {name: model.get_parameter(name).detach().clone() for name in personal}

        def proximal() -> Tensor:
            distances = [(v - received[name]).square().sum() for name, v in personal.items()]
            return self.pull / 2 * torch.stack(distances).sum()

        trainer.fit(model, only=personal.keys())  # the same names, in the shared model
        trainer.fit(twin(model), penalty=proximal)

    def personalize(self, model: nn.Module, trainer: Trainer) -> None:
        overwrite(model, twin(model).state_dict())
