"""APFL, which interpolates between a personal model and the shared one."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from fl_sim.models.layers import add_personal_copy, names_of, overwrite, personal_copy
from fl_sim.settings.values import Real
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.trainer import Trainer


@dataclass(frozen=True)
class APFL(Method):
    """APFL (Deng et al., 2020): a client's model is the mixture alpha v + (1 - alpha) w.

    The model w is shared. A full copy v and the number alpha are private.
    """

    alpha: Annotated[Real, Field(ge=0, le=1)] = 0.25
    adaptive: bool = True
    """Whether alpha is learned. It does not apply to `apart`, whose alpha is fixed."""
    apart: bool = True
    """Whether to follow the FedPerfix paper's baseline: v trains alone, becomes the mixture after
    each round, and is the model that is evaluated."""

    allowed_speedups = SPEEDUPS
    segmentation = True

    def build(self, model: nn.Module) -> nn.Module:
        add_personal_copy(model)
        model.alpha = nn.Parameter(torch.tensor([self.alpha]))
        return model

    def private(self, model: nn.Module) -> set[str]:
        return names_of(model, [personal_copy(model), model.alpha])

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        if self.apart:
            self._train_apart(model, trainer)
        else:
            self._train_together(model, trainer)

    def _train_apart(self, model: nn.Module, trainer: Trainer) -> None:
        personal = personal_copy(model)
        # The copy's own keys are the names that the shared tensors have in `model`.
        trainer.fit(model, only=personal.state_dict().keys())
        trainer.fit(personal)
        overwrite(personal, _mixture(model))

    def _train_together(self, model: nn.Module, trainer: Trainer) -> None:
        alpha = model.get_parameter("alpha")
        optimizer = trainer.optimizer(p for p in model.parameters() if p is not alpha)
        for images, labels in trainer.batches():
            # Both gradients are taken before either model moves.
            mixed_loss = trainer.loss(personal_copy(model), images, labels, weights=_mixture(model))
            trainer.step(optimizer, trainer.loss(model, images, labels) + mixed_loss)
            if self.adaptive and alpha.grad is not None:
                alpha.detach().sub_(alpha.grad, alpha=trainer.lr).clamp_(0, 1)
            alpha.grad = None

    def personalize(self, model: nn.Module, trainer: Trainer) -> None:
        values = personal_copy(model).state_dict()
        if not self.apart:
            # The buffers stay v's, since the mixture has run with v's BatchNorm statistics.
            values |= _mixture(model)
        overwrite(model, values)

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
    """Mix the parameters, so that gradients reach v and alpha, and not w."""
    alpha = model.get_parameter("alpha")
    shared = dict(model.named_parameters())
    return {
        name: torch.lerp(shared[name].detach(), v, alpha)
        for name, v in personal_copy(model).named_parameters()
    }
