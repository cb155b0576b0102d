"""The FedAdam aggregator."""

from dataclasses import dataclass

import numpy as np

from fl_sim.aggregation.aggregator import Aggregator, Update
from fl_sim.aggregation.uploads import Uploads
from fl_sim.io.tensors import Tensors
from fl_sim.settings.values import FractionBelowOne, Positive


@dataclass(frozen=True)
class FedAdam(Aggregator):
    """Adam on the mean change, with no bias correction (Reddi et al., 2021)."""

    lr: Positive = 0.01
    beta1: FractionBelowOne = 0.9
    beta2: FractionBelowOne = 0.99
    tau: Positive = 1e-3

    parameters_only = True
    supports_secure_aggregation = True

    def init(self, shared: Tensors) -> Tensors:
        """Start each tensor's first moment `m` and second moment `u` at zero."""
        return {
            f"{moment}.{name}": np.zeros_like(tensor)
            for name, tensor in shared.items()
            for moment in ("m", "u")
        }

    def update(self, state: Tensors, shared: Tensors, uploads: Uploads) -> Update:
        moments = {}
        updated = {}
        for name, mean in uploads.mean().items():
            change = mean - shared[name]
            m = self.beta1 * state[f"m.{name}"] + (1 - self.beta1) * change
            u = self.second_moment(state[f"u.{name}"], change**2)
            moments[f"m.{name}"] = m
            moments[f"u.{name}"] = u
            updated[name] = shared[name] + self.lr * m / (np.sqrt(u) + self.tau)
        return moments, updated

    def second_moment(self, u: np.ndarray, square: np.ndarray) -> np.ndarray:
        return np.asarray(self.beta2 * u + (1 - self.beta2) * square)
