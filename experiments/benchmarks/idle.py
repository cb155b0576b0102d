"""Training switched off: what is left of a round is the framework's own work."""

from dataclasses import dataclass

from torch import nn

import fl_sim


@dataclass(frozen=True)
class Idle(fl_sim.Method):
    def train(self, model: nn.Module, trainer: fl_sim.Trainer) -> None:
        """The client still loads the shared weights, and uploads them."""
