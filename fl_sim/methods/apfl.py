from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from fl_sim.models.layers import add_twin, names_of, overwrite, twin
from fl_sim.settings.values import Real
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.trainer import Trainer


@dataclass(frozen=True)
class APFL(Method):
    """Clients use alpha v + (1 - alpha) w, with v private and w shared (Deng et al., 2020)."""

    alpha: Annotated[Real, Field(ge=0, le=1)] = 0.25
    adaptive: bool = True
    """Whether alpha is learned. It does not apply to `apart`, whose alpha is fixed."""
    apart: bool = True
    """As in FedPerfix's baseline: v trains alone, takes the mixture after a round, and is used."""

    allowed_speedups = SPEEDUPS

    def build(self, model: nn.Module) -> nn.Module:
        add_twin(model).alpha = nn.Parameter(torch.tensor([self.alpha]))
        return model

    def private(self, model: nn.Module) -> set[str]:
        return names_of(model, [twin(model), model.alpha])

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        if self.apart:
            trainer.fit(model, only=twin(model).state_dict().keys())
            trainer.fit(twin(model))
            overwrite(twin(model), _mixture(model))
            return
        alpha = model.get_parameter("alpha")
        optimizer = trainer.optimizer(p for p in model.parameters() if p is not alpha)
        for images, labels in trainer.batches():
            # Both gradients are taken before either model moves.
            mixed_loss = trainer.loss(twin(model), images, labels, weights=_mixture(model))
            trainer.step(optimizer, trainer.loss(model, images, labels) + mixed_loss)
            if self.adaptive and alpha.grad is not None:
                alpha.detach().sub_(alpha.grad, alpha=trainer.lr).clamp_(0, 1)
            alpha.grad = None

    def personalize(self, model: nn.Module, trainer: Trainer) -> None:
        # The mixture has run with v's BatchNorm statistics, so they describe it.
        overwrite(model, twin(model).state_dict() | ({} if self.apart else _mixture(model)))

    def model_warning(self, model: nn.Module) -> str:
        if self.apart or model.get_parameter("alpha").item() >= self.alpha / 5:
            return ""
        return (
            "APFL's alpha has collapsed to under a fifth of its start, so the model is close to "
            "FedAvg's. Use apart=true, or adaptive=false."
        )

    def argument_warnings(self, given: Collection[str]) -> list[str]:
        if self.apart and "adaptive" in given:
            return ["`adaptive` does not apply to apart=true, whose alpha is fixed."]
        return []


def _mixture(model: nn.Module) -> dict[str, Tensor]:
    alpha, shared = model.get_parameter("alpha"), dict(model.named_parameters())
    return {
        name: torch.lerp(shared[name].detach(), v, alpha)
        for name, v in twin(model).named_parameters()
    }
