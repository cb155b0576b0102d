"""All that one client's round of training is given."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fl_sim.models.speedups.replay import Replayer
from fl_sim.training.data_loader import BatchLoader, FeatureCache
from fl_sim.training.dp_sgd import DpSgd
from fl_sim.training.schedules import Cosine


@dataclass(frozen=True, kw_only=True)
class TrainingContext:
    client: str
    round: int
    loader: BatchLoader
    rng: np.random.Generator
    round_in_phase: int = 1
    validation: BatchLoader | None = None
    locked: Collection[Tensor] = ()
    """The tensors that this client must not change in this phase."""
    schedule: Cosine | None = None
    dp_sgd: DpSgd | None = None
    feature_cache: FeatureCache | None = None
    may_cache_features: bool = False
    """Whether `fit` may compute the features once, when it trains only the head."""
    replayer: Replayer | None = None
