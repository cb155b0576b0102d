"""The coordinate-wise trimmed mean, a robust aggregator."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fl_sim.aggregation.aggregator import Aggregator, Update
from fl_sim.aggregation.uploads import Uploads
from fl_sim.io.tensors import Tensors
from fl_sim.settings.values import Real


@dataclass(frozen=True)
class TrimmedMean(Aggregator):
    """Each number's unweighted mean, without its highest and lowest values (Yin et al., 2018)."""

    trim: Annotated[Real, Field(ge=0, lt=0.5)] = 0.2
    """The share of the clients dropped at each end, rounded down."""

    def update(self, state: Tensors, shared: Tensors, uploads: Uploads) -> Update:
        dropped = self._dropped_per_end(len(uploads))
        means = {}
        for name, stack in uploads.stacks():
            stack.sort(axis=0)
            means[name] = stack[dropped : len(stack) - dropped].mean(axis=0)
        return state, means

    def client_count_warnings(self, clients: int) -> list[str]:
        if self.trim > 0 and not self._dropped_per_end(clients):
            return [f"trim = {self.trim} drops none of {clients} clients, so it guards nothing."]
        return []

    def _dropped_per_end(self, clients: int) -> int:
        return int(round(self.trim * clients, 9))  # or 0.29 * 100 would be rounded down to 28
