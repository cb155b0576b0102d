"""The weighted mean of the clients' tensors, as a streaming sum."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial

import numpy as np

from fl_sim.basics.cores import on_all_cores
from fl_sim.basics.tensor_files import Tensors

_CLIENTS_AT_ONCE = 8  # each is an open file, and a model's worth of memory


def weighted_mean(
    sent: Mapping[str, Collection[str]],
    weights: Mapping[str, int],
    load: Callable[[str], Tensors],
) -> dict[str, np.ndarray]:
    """Each tensor's mean over the clients that `sent` it.

    Each is summed in name order on one thread, so that neither arrival order nor the machine's
    size changes a bit; and by itself, so that memory-mapped updates stream through the cache.
    """
    totals: Counter[str] = Counter()
    for client, names in sent.items():
        totals.update(dict.fromkeys(names, weights[client]))
    sums: dict[str, np.ndarray] = {}

    def add(updates: dict[str, Tensors], name: str) -> None:
        for client, tensors in updates.items():
            if name in tensors:
                term = np.asarray(tensors[name] * np.float32(weights[client] / totals[name]))
                sums[name] = np.add(sums[name], term, out=term) if name in sums else term

    clients = sorted(sent)
    for start in range(0, len(clients), _CLIENTS_AT_ONCE):
        group = clients[start : start + _CLIENTS_AT_ONCE]
        on_all_cores(partial(add, {client: load(client) for client in group}), totals)
    return {name: sums[name] for name in totals}
