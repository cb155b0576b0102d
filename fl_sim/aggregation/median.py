"""The coordinate-wise median, a robust aggregator."""

from dataclasses import dataclass

import numpy as np

from fl_sim.aggregation.aggregator import Aggregator, Update
from fl_sim.aggregation.uploads import Uploads
from fl_sim.io.tensors import Tensors


@dataclass(frozen=True)
class Median(Aggregator):
    """Each number's median over the clients, unweighted (Yin et al., 2018)."""

    def update(self, state: Tensors, shared: Tensors, uploads: Uploads) -> Update:
        return state, {
            name: np.median(stack, axis=0, overwrite_input=True) for name, stack in uploads.stacks()
        }

    def client_count_warnings(self, clients: int) -> list[str]:
        if clients < 3:
            return [f"a median of {clients} clients is their plain mean, and no safer."]
        return []
