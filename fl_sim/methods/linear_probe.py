from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

from torch import nn

from fl_sim.methods.base import Method, Phase
from fl_sim.methods.feed import reuse_body
from fl_sim.models.layers import body_names
from fl_sim.plan import Job

PROBE_ROUNDS = 20
PROBE_LR = 3e-3


@dataclass(frozen=True)
class LinearProbe(Method):
    """One averaged head on a frozen network, whose features are computed once."""

    _defaults: ClassVar[Mapping[str, Any]] = {
        "partition": "domain",
        "val_fraction": 0.1,
        "rounds": PROBE_ROUNDS,
        "lr": PROBE_LR,
        "local_epochs": 1,
    }

    def frozen(self, model: nn.Module) -> set[str]:
        return body_names(model)

    def _phases(self, model: nn.Module, job: Job) -> list[Phase]:
        features = cache(lambda: reuse_body(model, lasting=True))
        return [Phase("head", job.settings.rounds, self.train, reuse=lambda _: features())]
