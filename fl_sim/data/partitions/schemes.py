"""Assign units (images, or groups of them) to clients. Each scheme returns every unit's owner."""

import numpy as np

from fl_sim.data.partitions.samples import positions_by_value


def iid(units: int, clients: int, rng: np.random.Generator) -> np.ndarray:
    return rng.permutation(np.arange(units) % clients)


def shards(
    labels: np.ndarray, clients: int, per_client: int, rng: np.random.Generator
) -> np.ndarray:
    """Sort by label, cut into equal shards, and give `per_client` of them to every client."""
    by_label = np.lexsort((rng.random(len(labels)), labels))
    shard_owners = iid(clients * per_client, clients, rng)
    owners = np.empty(len(labels), np.int64)
    owners[by_label] = shard_owners[np.arange(len(labels)) * len(shard_owners) // len(labels)]
    return owners


def dirichlet(
    labels: np.ndarray, clients: int, alpha: float, rng: np.random.Generator
) -> np.ndarray:
    """Divide each class among the clients, in shares drawn from Dirichlet(alpha)."""
    owners = np.empty(len(labels), np.int64)
    for positions in positions_by_value(labels).values():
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
    owners: np.ndarray, labels: np.ndarray, sizes: np.ndarray, clients: int, min_samples: int
) -> np.ndarray:
    """Bring each client to `min_samples` images with units from the largest clients.

    Redrawing until no client is short may never end. A donor gives from its commonest class,
    which disturbs the skew least.
    """
    owners = owners.copy()
    totals = np.bincount(owners, sizes, clients)
    for client in np.flatnonzero(totals < min_samples):
        while totals[client] < min_samples:
            donor = int(totals.argmax())
            donor_units = np.flatnonzero(owners == donor)
            class_sizes = np.bincount(labels[donor_units])[labels[donor_units]]
            before = totals[client]
            for unit in donor_units[np.lexsort((labels[donor_units], -class_sizes))]:
                if totals[client] >= min_samples:
                    break
                if totals[donor] - sizes[unit] >= min_samples:
                    owners[unit] = client
                    totals[donor] -= sizes[unit]
                    totals[client] += sizes[unit]
            if totals[client] == before:
                return owners
    return owners
