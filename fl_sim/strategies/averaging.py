"""The weighted mean of the clients' tensors."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from fl_sim.basics.tensor_files import Tensors


def weighted_mean(
    updates: Mapping[str, Tensors], weights: Mapping[str, int]
) -> dict[str, np.ndarray]:
    """Each tensor's mean over the clients that sent it.

    Summed in name order on one thread, so that neither arrival order nor the machine's size
    changes a bit; and tensor by tensor, so that memory-mapped updates stream through the cache.
    """
    totals: Counter[str] = Counter()
    for client, tensors in updates.items():
        totals.update(dict.fromkeys(tensors, weights[client]))
    means = {}
    for name, total in totals.items():
        first, *others = (client for client in sorted(updates) if name in updates[client])
        mean = np.asarray(updates[first][name] * np.float32(weights[first] / total))
        term = np.empty_like(mean)
        for client in others:
            mean += np.multiply(
                updates[client][name], np.float32(weights[client] / total), out=term
            )
        means[name] = mean
    return means
