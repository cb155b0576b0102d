"""A linear probe on a frozen network."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from fl_sim.models.layers import body_names
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.phases import Outline, Phase

PROBE_ROUNDS = 20
PROBE_LR = 3e-3


@dataclass(frozen=True)
class LinearProbe(Method):
    """A linear probe: a head is trained on a frozen network, whose features are computed once.

    The head is shared, and nothing is private.
    """

    allowed_speedups = SPEEDUPS
    supports_dp = True
    supports_attention = True

    default_settings: ClassVar[Mapping[str, Any]] = {
        "partition": "domain",
        "val_fraction": 0.1,
        "rounds": PROBE_ROUNDS,
        "lr": PROBE_LR,
        "local_epochs": 1,
    }

    def frozen(self, model: nn.Module) -> set[str]:
        return body_names(model)

    def plan_phases(self, model: nn.Module, run: Outline) -> list[Phase]:
        return [Phase("head", run.rounds)]
