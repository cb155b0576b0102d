"""FedAvg's weighted mean of the clients' tensors, in memory that does not grow with the clients."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from fl_sim.io.tensors import Tensors
from fl_sim.utils.cores import on_all_cores

_CLIENTS_AT_ONCE = 8  # each is an open file, and a model's worth of memory


def weighted_mean(
    names: Sequence[str], weights: Mapping[str, int], load: Callable[[str], Tensors]
) -> dict[str, np.ndarray]:
    """Average the named tensors over the clients of `weights`. `load` opens a client's tensors."""
    total_weight = sum(weights.values())
    clients = list(weights)
    sums: dict[str, np.ndarray] = {}

    # One thread sums a tensor, in the clients' order, so that neither the order of arrival nor
    # the number of cores changes a bit. Going tensor by tensor lets mapped files stream.
    def accumulate(opened: dict[str, Tensors], name: str) -> None:
        for client, tensors in opened.items():
            term = np.asarray(tensors[name] * np.float32(weights[client] / total_weight))
            sums[name] = np.add(sums[name], term, out=term) if name in sums else term

    for start in range(0, len(clients), _CLIENTS_AT_ONCE):
        group = clients[start : start + _CLIENTS_AT_ONCE]
        opened = {client: load(client) for client in group}
        on_all_cores(partial(accumulate, opened), names)
        del opened  # before the next group is opened
    return {name: sums[name] for name in names}
