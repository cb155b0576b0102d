"""The FedYogi aggregator."""

from dataclasses import dataclass

import numpy as np

from fl_sim.aggregation.fedadam import FedAdam


@dataclass(frozen=True)
class FedYogi(FedAdam):
    """FedAdam, with a second moment that moves by bounded steps (Reddi et al., 2021)."""

    def second_moment(self, u: np.ndarray, square: np.ndarray) -> np.ndarray:
        return np.asarray(u - (1 - self.beta2) * square * np.sign(u - square))
