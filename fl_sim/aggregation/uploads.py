"""A round's uploads, opened a few at a time so that memory need not grow with the clients."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from fl_sim.io.tensors import Tensors
from fl_sim.utils.cores import on_all_cores

_CLIENTS_AT_ONCE = 8  # each is an open file, and a model's worth of memory
_STACK_BYTES = 2**28


@dataclass(frozen=True)
class Upload:
    client: str
    weight: int
    """What it counts for in a mean: its number of training images."""
    tensors: Tensors
    """The client's new values, not their changes."""


class Uploads:
    """Handed to `Aggregator.update`. Iterating gives each `Upload`, in the order of the names."""

    def __init__(
        self,
        shared: Tensors,
        weights: Mapping[str, int],
        load: Callable[[str], Tensors],
        population: int,
    ) -> None:
        self.population = population
        """The number of all the run's clients, sampled or not."""
        self._shared, self._load = shared, load
        self._weights = dict(sorted(weights.items()))

    def __len__(self) -> int:
        return len(self._weights)

    def __iter__(self) -> Iterator[Upload]:
        for client, weight in self._weights.items():
            tensors = self._load(client)
            yield Upload(client, weight, {name: tensors[name] for name in self._shared})

    def mean(self) -> dict[str, np.ndarray]:
        """Weighted, as a streaming sum.

        Each tensor is summed in name order on one thread, so that neither arrival order nor the
        machine's size changes a bit; and by itself, so that mapped files stream through the cache.
        """
        total, clients = sum(self._weights.values()), list(self._weights)
        sums: dict[str, np.ndarray] = {}

        def add(group: dict[str, Tensors], name: str) -> None:
            for client, tensors in group.items():
                term = np.asarray(tensors[name] * np.float32(self._weights[client] / total))
                sums[name] = np.add(sums[name], term, out=term) if name in sums else term

        for start in range(0, len(clients), _CLIENTS_AT_ONCE):
            group = clients[start : start + _CLIENTS_AT_ONCE]
            on_all_cores(partial(add, {one: self._load(one) for one in group}), self._shared)
        return {name: sums[name] for name in self._shared}

    def stacks(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each tensor's name, and every client's value of it along a new first axis."""
        for names in self._groups():
            stacks = {n: np.empty((len(self), *self._shared[n].shape), np.float32) for n in names}
            for row, upload in enumerate(self):
                for name in names:
                    stacks[name][row] = upload.tensors[name]
            yield from ((name, stacks.pop(name)) for name in names)

    def _groups(self) -> list[list[str]]:
        """As many tensors as fit, since each group opens every upload again."""
        groups: list[list[str]] = []
        room = 0
        for name, tensor in self._shared.items():
            if (size := len(self) * tensor.nbytes) > room or not groups:
                groups.append([])
                room = _STACK_BYTES
            groups[-1].append(name)
            room -= size
        return groups
