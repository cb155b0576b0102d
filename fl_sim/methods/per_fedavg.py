from dataclasses import dataclass

import torch
from torch import nn

from fl_sim.settings.values import Count, Positive
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.trainer import Trainer


@dataclass(frozen=True)
class PerFedAvg(Method):
    """First-order MAML: shared weights that one local step adapts well (Fallah et al., 2020)."""

    beta: Positive | None = None
    """The size of the real step. By default, `lr`, which is the size of the trial step."""
    finetune_steps: Count = 1

    allowed_speedups = SPEEDUPS

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        weights = dict(model.named_parameters())
        optimizer = trainer.optimizer(weights.values(), lr=self.beta)
        batches = trainer.batches()
        for first in batches:
            second = next(batches, first)  # an odd batch out serves as both
            slopes = torch.autograd.grad(trainer.loss(model, *first), list(weights.values()))
            trial = {
                name: weight.sub(slope, alpha=trainer.lr)
                for (name, weight), slope in zip(weights.items(), slopes, strict=True)
            }
            # The slopes are constants, so the gradient at the trial weights lands on the originals.
            trainer.step(optimizer, trainer.loss(model, *second, weights=trial))

    def personalize(self, model: nn.Module, trainer: Trainer) -> None:
        # The step that training prepared for, whatever the run's optimizer.
        trainer.fit(
            model, steps=self.finetune_steps, optimizer=lambda p: torch.optim.SGD(p, trainer.lr)
        )
