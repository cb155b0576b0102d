"""A round's uploads, opened a few at a time so that memory need not grow with the clients."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from fl_sim.aggregation.mean import weighted_mean
from fl_sim.io.tensors import Tensors

_STACK_BYTES = 2**28


@dataclass(frozen=True)
class Upload:
    """The tensors that one client sent in a round.

    Attributes:
        client: The client's name.
        weight: Its weight in a mean: its number of training images, or 1 under `equal_weights`.
        tensors: The client's new values by name, and not their changes.
    """

    client: str
    weight: int
    tensors: Tensors


class Uploads:
    """The uploads of one round, as `Aggregator.update` receives them.

    Iterating opens one `Upload` at a time, in the order of the clients' names. `len` gives the
    number of clients that count in this round.

    Args:
        shared: The tensors that the clients trained from. Only these names are read from an upload.
        weights: The weight of each client that counts in this round.
        load: A function from a client's name to the tensors that it sent.
        population: The number of the run's clients.

    Attributes:
        population: The number of all the run's clients, sampled or not.
        clients: The names of those that count in this round, in order.
    """

    def __init__(
        self,
        shared: Tensors,
        weights: Mapping[str, int],
        load: Callable[[str], Tensors],
        population: int,
    ) -> None:
        self.population = population
        self._shared = shared
        self._load = load
        self._weights = dict(sorted(weights.items()))
        self.clients = tuple(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    def __iter__(self) -> Iterator[Upload]:
        for client, weight in self._weights.items():
            tensors = self._load(client)
            yield Upload(client, weight, {name: tensors[name] for name in self._shared})

    def mean(self) -> dict[str, np.ndarray]:
        """Compute the weighted mean of the uploads, with only a few of them open at once.

        Returns:
            The mean of each tensor, by name.
        """
        return weighted_mean(list(self._shared), self._weights, self._load)

    def stacks(self) -> Iterator[tuple[str, np.ndarray]]:
        """Gather every client's value of each tensor, for an aggregator such as the median.

        It holds up to 256 MiB of stacks at once, or one stack if that is larger.

        Yields:
            A tensor's name, and a float32 array of its values with the clients along a new first
            axis, in the order of their names. The array is a copy, and may be changed in place.
        """
        for names in self._tensor_groups():
            stacks = {
                name: np.empty((len(self), *self._shared[name].shape), np.float32) for name in names
            }
            for row, upload in enumerate(self):
                for name in names:
                    stacks[name][row] = upload.tensors[name]
            for name in names:
                yield name, stacks.pop(name)

    def _tensor_groups(self) -> list[list[str]]:
        """Group as many tensors as fit in memory, since each group opens every upload again."""
        groups: list[list[str]] = []
        bytes_left = 0
        for name, tensor in self._shared.items():
            stack_bytes = len(self) * tensor.nbytes
            if not groups or stack_bytes > bytes_left:
                groups.append([])
                bytes_left = _STACK_BYTES
            groups[-1].append(name)
            bytes_left -= stack_bytes
        return groups
