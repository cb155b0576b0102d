"""The base class of the aggregators, and the default one, which overrides nothing."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from fl_sim.aggregation.uploads import Uploads
from fl_sim.io.tensors import Tensors

Update = tuple[Tensors, Tensors]
"""An aggregator's next state, and the next shared tensors."""


@dataclass(frozen=True)
class Aggregator:
    """The base of every aggregator, by which the server combines the clients' uploads.

    With nothing overridden, it takes their weighted mean. A subclass is a frozen dataclass, and its
    fields are its `aggregator-args`. It keeps nothing itself: whatever must survive a round is in
    its state, which is committed with the round. Tensors are dictionaries of NumPy arrays, by name.

    Attributes:
        parameters_only: If true, the aggregator is given only parameters, and buffers get the mean.
            Set it for an optimizer, whose step could make a running variance negative.
    """

    parameters_only: ClassVar[bool] = False

    supports_secure_aggregation: ClassVar[bool] = False
    """Internal: whether a built-in aggregator reads nothing but the mean of the uploads."""

    def init(self, shared: Tensors) -> Tensors:
        """Create the state for the first round of a phase.

        Args:
            shared: The current values of the shared tensors that this aggregator updates.

        Returns:
            Arrays of numbers, under any names. By default there are none.
        """
        return {}

    def update(self, state: Tensors, shared: Tensors, uploads: Uploads) -> Update:
        """Combine one round's uploads.

        Args:
            state: What `init` returned, or the last call of `update` in this phase.
            shared: The tensors that the clients trained from.
            uploads: The new values of those tensors, from each client that counts in this round.

        Returns:
            The pair of the next state and the next shared tensors. The tensors must be finite, and
            have the names and the shapes of `shared`. If they do not, or if this method raises, the
            run stops with a `RunError`.
        """
        return state, uploads.mean()

    def for_clients(
        self, state: Tensors, shared: Tensors, uploads: Uploads
    ) -> Iterable[tuple[str, Tensors]]:
        """Give clients tensors of their own, which they then receive in place of the shared ones.

        Write it as a generator: each client's tensors go to disk before the next are asked for.

        Args:
            state: The state that this round's `update` has returned.
            shared: The shared tensors that it has returned.
            uploads: The same uploads.

        Returns:
            Pairs of any client's name and its values of some or all of the tensors in `shared`. A
            client keeps them until it is given others. By default, there are none.
        """
        return ()

    @property
    def personalizes(self) -> bool:
        """Internal: whether it overrides `for_clients`."""
        return type(self).for_clients is not Aggregator.for_clients

    def client_count_warnings(self, clients: int) -> list[str]:
        """Say why this aggregator would not do its job with so many clients in a round.

        Args:
            clients: The number of clients that each round samples.

        Returns:
            The warnings to show before the run starts. By default there are none.
        """
        return []


@dataclass(frozen=True)
class Mean(Aggregator):
    """The mean, weighted by the clients' numbers of training images (McMahan et al., 2017)."""

    supports_secure_aggregation = True
