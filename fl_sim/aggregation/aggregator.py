"""What a server's rule is."""

from dataclasses import dataclass
from typing import ClassVar

from fl_sim.aggregation.uploads import Uploads
from fl_sim.io.tensors import Tensors

Update = tuple[Tensors, Tensors]
"""A rule's next state, and the next shared tensors."""


@dataclass(frozen=True)
class Aggregator:
    """The base of every rule by which the server combines uploads. Tensors are NumPy arrays.

    A subclass is a frozen dataclass, and its fields are its `aggregator-args`. It keeps nothing
    itself: whatever must survive a round is in its state, which is committed with the round.
    """

    parameters_only: ClassVar[bool] = False
    """If so, buffers get the mean instead: an optimizer could make a variance negative."""

    supports_secure_aggregation: ClassVar[bool] = False
    """Internal: whether a built-in aggregator reads nothing but the mean of the uploads."""

    def init(self, shared: Tensors) -> Tensors:
        """The state before a phase's first round."""
        return {}

    def update(self, state: Tensors, shared: Tensors, uploads: Uploads) -> Update:
        """`shared` is what the clients trained from."""
        return state, uploads.mean()

    def client_count_warnings(self, clients: int) -> list[str]:
        """Say why this aggregator would not do its job with so many clients in a round."""
        return []
