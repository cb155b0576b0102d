"""Per-FedAvg, which meta-learns the shared weights."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from fl_sim.settings.values import Count, Positive
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.trainer import Trainer


@dataclass(frozen=True)
class PerFedAvg(Method):
    """Per-FedAvg (Fallah et al., 2020): first-order MAML, for weights that one step adapts well.

    Everything is shared. A client is evaluated on a copy that has taken `finetune_steps` steps.
    """

    beta: Positive | None = None
    """The size of the real step. By default, `lr`, which is the size of the trial step."""
    finetune_steps: Count = 1

    allowed_speedups = SPEEDUPS

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        weights = dict(model.named_parameters())
        optimizer = trainer.optimizer(weights.values(), lr=self.beta)
        batches = trainer.batches()
        for first in batches:
            second = next(batches, first)  # an unpaired last batch serves as both
            gradients = torch.autograd.grad(trainer.loss(model, *first), list(weights.values()))
            trial = {
                name: weight.sub(gradient, alpha=trainer.lr)
                for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
            }
            # `gradients` are constants, so the gradient at the trial weights reaches the originals.
            trainer.step(optimizer, trainer.loss(model, *second, weights=trial))

    def personalize(self, model: nn.Module, trainer: Trainer) -> None:
        # Training prepared for a step of plain SGD, whatever the run's optimizer is.
        sgd = partial(torch.optim.SGD, lr=trainer.lr)
        trainer.fit(model, steps=self.finetune_steps, optimizer=sgd)
