"""The FedAvgM aggregator."""

from dataclasses import dataclass

import numpy as np

from fl_sim.aggregation.aggregator import Aggregator, Update
from fl_sim.aggregation.uploads import Uploads
from fl_sim.io.tensors import Tensors
from fl_sim.settings.values import FractionBelowOne, Positive


@dataclass(frozen=True)
class FedAvgM(Aggregator):
    """The mean change, with momentum on the server (Hsu et al., 2019)."""

    lr: Positive = 1.0
    momentum: FractionBelowOne = 0.9

    parameters_only = True
    supports_secure_aggregation = True

    def init(self, shared: Tensors) -> Tensors:
        return {name: np.zeros_like(tensor) for name, tensor in shared.items()}

    def update(self, state: Tensors, shared: Tensors, uploads: Uploads) -> Update:
        mean = uploads.mean()
        velocity = {}
        updated = {}
        for name, tensor in shared.items():
            velocity[name] = self.momentum * state[name] + (mean[name] - tensor)
            updated[name] = tensor + self.lr * velocity[name]
        return velocity, updated
