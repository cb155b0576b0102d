"""What a method is."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import nn

from fl_sim.aggregation.aggregator import Aggregator
from fl_sim.aggregation.mean import Mean
from fl_sim.models.layers import drop_twin
from fl_sim.protocol.plan import Job
from fl_sim.settings.fields import Settings
from fl_sim.training.phases import Outline, Phase
from fl_sim.training.trainer import Trainer

SPEEDUPS = ("features", "layers", "replay")


@dataclass(frozen=True)
class Method:
    """The base of every method. With nothing overridden, it is FedAvg.

    A subclass is a frozen dataclass, and its fields are its `method-args`. It keeps no state:
    whatever must survive a round is a parameter or a buffer of the model. It never loads, saves
    or sends a tensor, so it cannot leak one.
    """

    allowed_speedups: ClassVar[Collection[str]] = ()
    """Some of SPEEDUPS. Each bypasses a module's `forward`, so a method must ask for it."""

    multi_label: ClassVar[bool] = False
    """Whether its own training takes labels that are a 0 or 1 for each finding."""

    def build(self, model: nn.Module) -> nn.Module:
        """Add to the timm network, or wrap it."""
        return model

    def private(self, model: nn.Module) -> set[str]:
        """The tensors that stay on the client."""
        return set()

    def frozen(self, model: nn.Module) -> set[str]:
        """The tensors that keep their initial values and are never sent. The rest are shared."""
        return set()

    def statistic_names(self, model: nn.Module) -> set[str]:
        """The buffers that are not weights. The run's aggregator leaves the shared ones alone."""
        return set()

    def statistics_rule(self) -> Aggregator:
        """How the server combines those."""
        return Mean()

    def plan_phases(self, model: nn.Module, run: Outline) -> list[Phase]:
        """The run's rounds, in stretches that train the same tensors."""
        return [Phase("train", run.rounds)]

    def train(self, model: nn.Module, trainer: Trainer) -> None:
        """One round on one client."""
        trainer.fit(model)

    def personalize(self, model: nn.Module, trainer: Trainer) -> None:
        """Change a throwaway copy of the client's model into the one that is evaluated."""

    # Internal from here on: hooks for the built-in methods.

    _defaults: ClassVar[Mapping[str, Any]] = {}

    def _check(self, settings: Settings) -> None:
        """Raise an InputError if the method cannot work with these."""

    def _remarks(self, given: Collection[str]) -> list[str]:
        """What to say of the `method-args` that were given."""
        return []

    def _assemble(self, network: nn.Module, job: Job, pretrained: bool) -> nn.Module:
        return self.build(network)

    def _initialize(self, model: nn.Module) -> None:
        """Set shared tensors' first values. The server alone does this."""

    def _weight_sources(self, job: Job) -> list[tuple[str, str]]:
        """The `weights` and `model` of each pretrained network that clients must fetch."""
        return [(job.settings.weights, job.settings.model)] if job.settings.weights else []

    def _phases(self, model: nn.Module, job: Job) -> list[Phase]:
        return self.plan_phases(model, Outline(job.settings.rounds, job.clients, job.classes))

    def _passes(self, settings: Settings) -> int:
        """Over a client's images in one round, for the accounting under `epsilon`."""
        return settings.local_epochs

    def _doubt(self, model: nn.Module) -> str:
        """Why a client's trained model may not be what the method promises."""
        return ""

    def _merged(self, model: nn.Module) -> dict[str, np.ndarray]:
        """The values that tensors must have once `_trim` has removed others."""
        return {}

    def _trim(self, model: nn.Module) -> None:
        """Remove what an exported model does not need."""
        drop_twin(model)
