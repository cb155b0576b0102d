"""The inputs of one client's round of training."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from fl_sim.models.speedups.cuda_graphs import CudaGraphs
from fl_sim.training.data_loader import BatchLoader
from fl_sim.training.dp_sgd import DpSgd
from fl_sim.training.feature_cache import FeatureCache
from fl_sim.training.logged_values import LoggedValues
from fl_sim.training.schedules import Cosine


@dataclass(frozen=True, kw_only=True)
class TrainingContext:
    """Internal: what `ModelRunner` gives to a `Trainer`. A method sees only the trainer."""

    client: str
    round: int
    loader: BatchLoader
    rng: np.random.Generator
    round_in_phase: int = 1
    validation: BatchLoader | None = None
    locked: Collection[Tensor] = ()
    """The tensors that this client must not change in this phase."""
    backbone: Collection[Tensor] = ()
    """The tensors that are trained at `backbone-lr`."""
    work: float = 1.0
    """The share of its usual steps that the client takes."""
    logged: LoggedValues = field(default_factory=LoggedValues)
    schedule: Cosine | None = None
    dp_sgd: DpSgd | None = None
    feature_cache: FeatureCache | None = None
    may_cache_features: bool = False
    """Whether `fit` may compute the features once, when it trains only the head."""
    cuda_graphs: CudaGraphs | None = None
