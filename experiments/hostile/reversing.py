"""FedAvg, with one client that sends a multiple of its update."""

from dataclasses import dataclass

import torch
from torch import nn

import fl_sim


@dataclass(frozen=True)
class Reversing(fl_sim.Method):
    client: str = "c00"
    factor: float = -4.0

    def train(self, model: nn.Module, trainer: fl_sim.Trainer) -> None:
        received = [parameter.detach().clone() for parameter in model.parameters()]
        trainer.fit(model)
        if trainer.client == self.client:
            with torch.no_grad():
                for parameter, start in zip(model.parameters(), received, strict=True):
                    parameter.copy_(start + self.factor * (parameter - start))
