from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import nn

from fl_sim.models.layers import add_twin, names_of, overwrite, twin
from fl_sim.settings.values import Real
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.penalties import proximal
from fl_sim.training.trainer import Trainer


@dataclass(frozen=True)
class Ditto(Method):
    """A private model, pulled toward the shared one that the client received (Li et al., 2021)."""

    pull: Annotated[Real, Field(ge=0)] = 0.1
    """The paper's lambda."""

    allowed_speedups = SPEEDUPS

    def build(self, model: nn.Module) -> nn.Module:
        return add_twin(model)

    def private(self, model: nn.Module) -> set[str]:
        return names_of(model, [twin(model)])

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        pull = proximal(twin(model), model, self.pull)
        trainer.fit(
            model, only=twin(model).state_dict().keys()
        )  # the same names, in the shared one
        trainer.fit(twin(model), penalty=pull)

    def personalize(self, model: nn.Module, trainer: Trainer) -> None:
        overwrite(model, twin(model).state_dict())
