"""Local training, the baseline with no federation."""

from dataclasses import dataclass

from torch import nn

from fl_sim.training.method import SPEEDUPS, Method


@dataclass(frozen=True)
class Local(Method):
    """No federation: each client trains its own model, in the rounds when it is sampled.

    Everything is private, and nothing is shared.
    """

    allowed_speedups = SPEEDUPS
    supports_dp = True

    def private(self, model: nn.Module) -> set[str]:
        return set(model.state_dict())
