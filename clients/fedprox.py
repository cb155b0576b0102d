"""A method of your own. In this folder: fl-sim run --method fedprox:FedProx --method-args mu=0.1"""

from dataclasses import dataclass

from torch import Tensor, nn

import fl_sim


@dataclass(frozen=True)
class FedProx(fl_sim.Method):
    """A private head, and a body held near the weights that the client received."""

    mu: float = 0.01

    def private(self, model: nn.Module) -> set[str]:
        return fl_sim.layer_names(model, "head")

    def train(self, model: nn.Module, trainer: fl_sim.Trainer) -> None:
        head = self.private(model)
        body = [(p, p.detach().clone()) for name, p in model.named_parameters() if name not in head]

        def proximal() -> Tensor:
            return self.mu / 2 * sum((p - received).square().sum() for p, received in body)

        trainer.fit(model, penalty=proximal)
