"""Ways to deal units (images, or groups of them) to clients. Each returns every unit's owner."""

import numpy as np

from fl_sim.data.partitions.samples import members


def iid(units: int, clients: int, rng: np.random.Generator) -> np.ndarray:
    return rng.permutation(np.arange(units) % clients)


def shards(labels: np.ndarray, clients: int, each: int, rng: np.random.Generator) -> np.ndarray:
    """Sort by label, cut into equal shards, and deal `each` of them to every client."""
    by_label = np.lexsort((rng.random(len(labels)), labels))
    shard_owners = iid(clients * each, clients, rng)
    owners = np.empty(len(labels), np.int64)
    owners[by_label] = shard_owners[np.arange(len(labels)) * len(shard_owners) // len(labels)]
    return owners


def dirichlet(
    labels: np.ndarray, clients: int, alpha: float, rng: np.random.Generator
) -> np.ndarray:
    """Deal each class in shares drawn from Dirichlet(alpha)."""
    owners = np.empty(len(labels), np.int64)
    for positions in members(labels).values():
        bounds = np.cumsum(_dirichlet_shares(clients, alpha, rng))[:-1] * len(positions)
        ranks = np.arange(len(positions)) + rng.random()
        owners[rng.permutation(positions)] = np.searchsorted(bounds, ranks)
    return owners


def _dirichlet_shares(clients: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    # In logarithms, as Gamma(a) = Gamma(a + 1) U^(1/a): for a small alpha every draw underflows.
    alpha = min(max(alpha, 1e-100), 1e100)
    logs = np.log(rng.gamma(alpha + 1, size=clients)) + np.log1p(-rng.random(clients)) / alpha
    shares: np.ndarray = np.exp(logs - logs.max())
    shares /= shares.sum()
    return shares


def top_up(
    owners: np.ndarray, labels: np.ndarray, sizes: np.ndarray, clients: int, least: int
) -> np.ndarray:
    """Bring each client to `least` images with units from the largest clients.

    Redrawing until no client is short may never end. A donor gives from its commonest class,
    which disturbs the skew least.
    """
    owners = owners.copy()
    totals = np.bincount(owners, sizes, clients)
    for client in np.flatnonzero(totals < least):
        while totals[client] < least:
            donor = int(totals.argmax())
            held = np.flatnonzero(owners == donor)
            commonness = np.bincount(labels[held])[labels[held]]
            before = totals[client]
            for unit in held[np.lexsort((labels[held], -commonness))]:
                if totals[client] >= least:
                    break
                if totals[donor] - sizes[unit] >= least:
                    owners[unit] = client
                    totals[donor] -= sizes[unit]
                    totals[client] += sizes[unit]
            if totals[client] == before:
                return owners
    return owners
