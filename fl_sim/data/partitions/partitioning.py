"""Partition the images among the clients and the server, and split each one's share."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fl_sim.data.partitions import schemes
from fl_sim.data.partitions.folds import unsplit, with_test_fold
from fl_sim.data.partitions.holdout import hash_units, hold_out, sample_units
from fl_sim.data.partitions.partition_file import apply_partition_file
from fl_sim.data.partitions.samples import (
    SPLIT_NAMES,
    TEST,
    UNDECIDED,
    VAL,
    ClientSplit,
    Samples,
    positions_by_value,
)
from fl_sim.protocol.plan import SERVER
from fl_sim.settings.fields import PARTITIONS, Settings
from fl_sim.utils import limits
from fl_sim.utils.errors import InputError, listing, suggestion
from fl_sim.utils.names import name_key
from fl_sim.utils.seeds import derive_rng

_PARTITIONS_BY_LABEL = ("dirichlet", "domain-dirichlet", "shards")
_NO_DOMAINS = (
    "the data has no domains. Use <domain>/<class>/ folders, or a manifest with a column `domain`."
)


@dataclass(frozen=True)
class Partition:
    clients: dict[str, ClientSplit]
    server: ClientSplit
    """Its train and val are what `server-data` set aside, and its test is the target domain."""


def partition(samples: Samples, settings: Settings, earlier: np.ndarray | None = None) -> Partition:
    """Partition the images for a simulation. `earlier` has the splits that images must keep."""
    if settings.partition not in PARTITIONS:
        samples = apply_partition_file(samples, Path(settings.partition))
    samples = samples.with_earlier_splits(earlier)
    labels = samples.labels
    if settings.fold:
        samples = unsplit(samples, without_labels=settings.partition not in _PARTITIONS_BY_LABEL)
    refuse_straddling_groups(samples)
    if settings.partition not in _PARTITIONS_BY_LABEL:
        samples = _hide_test_labels(samples, settings)
    domains = thinned_domains(samples, settings)
    target = take_target(domains, settings.target)
    if samples.groups is not None and len(target) and domains:
        in_sources = samples.groups[np.concatenate(list(domains.values()))]
        both = np.intersect1d(samples.groups[target], in_sources)
        if len(both):
            raise InputError(
                f"the group '{both[0]}' has images in both the target and a source domain, so it "
                "would be trained on and tested. Remove it from one."
            )
    for_server = _take_server_share(samples, domains, settings)
    by_client = _assign_clients(samples, domains, settings)
    if len(by_client) > limits.CLIENTS:
        raise InputError(
            f"the split has {len(by_client):,} clients; the limit is {limits.CLIENTS:,}."
        )
    if settings.fold:
        samples = _in_fold(replace(samples, labels=labels), by_client, settings)
    group_splits: dict[str, int] = {}
    clients = {
        name: _split_client(samples, by_client[name], name, settings, group_splits)
        for name in sorted(by_client)
    }
    if not any(len(split.test) for split in clients.values()):
        raise InputError("no client has a test image. Give each more images: raise `min-samples`.")
    server = split_server(samples, for_server, settings)
    return Partition(clients, replace(server, test=target))


def partition_site(samples: Samples, name: str, settings: Settings) -> ClientSplit:
    """Split a real site's images as a simulation would split the domain of that name."""
    labels = samples.labels
    if settings.fold:
        samples = unsplit(samples, without_labels=True)
    samples = _hide_test_labels(samples, settings)
    refuse_straddling_groups(samples)
    indices = _subsample(samples, np.arange(len(samples.labels)), name, settings)
    if settings.fold:
        samples = _in_fold(replace(samples, labels=labels), {name: indices}, settings)
    return _split_client(samples, indices, name, settings, {})


def _in_fold(samples: Samples, by_client: dict[str, np.ndarray], settings: Settings) -> Samples:
    return _hide_test_labels(with_test_fold(samples, by_client, settings), settings)


def _hide_test_labels(samples: Samples, settings: Settings) -> Samples:
    """Give all the prescribed test images one label of their own, under `blind-split`.

    Images are drawn in the order of their labels, so a test label could move a training image.
    """
    if not (settings.blind_split or settings.fold):
        return samples
    return replace(samples, labels=np.where(samples.splits == TEST, 0, samples.labels + 1))


def _split_client(
    samples: Samples,
    indices: np.ndarray,
    name: str,
    settings: Settings,
    group_splits: dict[str, int],
) -> ClientSplit:
    if len(indices) < settings.min_samples:
        raise InputError(
            f"client '{name}' has {len(indices)} images, fewer than min-samples "
            f"({settings.min_samples}). Give it more, or lower `min-samples`."
        )
    is_new = samples.is_new[indices]
    new = indices[is_new]
    # Where the source names the test images, none is taken from those that it calls train.
    predefined_test = UNDECIDED not in samples.splits[new] and samples.names_test_images
    split = hold_out(samples, new, name, settings, group_splits, test=not predefined_test)
    if not is_new.all():
        split = _with_earlier(split, samples, indices[~is_new])
    if not len(split.train):
        raise InputError(
            f"client '{name}' has no training images: all {len(indices)} are val or test."
        )
    return split


def _with_earlier(split: ClientSplit, samples: Samples, earlier: np.ndarray) -> ClientSplit:
    """Add the images of an earlier run's patients, each to the split that it was in."""
    parts = [
        samples.in_order(np.concatenate([new, earlier[samples.splits[earlier] == code]]))
        for code, new in enumerate(split.parts().values())
    ]
    return ClientSplit(*parts)


def split_server(samples: Samples, indices: np.ndarray, settings: Settings) -> ClientSplit:
    """Split the server's images into train and val. It tests on the target domain alone."""
    split = hold_out(samples, indices, SERVER, settings, {}, test=False)
    return replace(split, test=indices[:0])


def refuse_straddling_groups(samples: Samples) -> None:
    """Refuse data whose prescribed splits put one group's images in two of them."""
    if samples.groups is None:
        return
    group_splits: dict[str, int] = {}
    for group, split in zip(samples.groups.tolist(), samples.splits.tolist(), strict=True):
        if split != UNDECIDED and group_splits.setdefault(group, split) != split:
            raise InputError(
                f"the group '{group}' has images in both {SPLIT_NAMES[group_splits[group]]} and "
                f"{SPLIT_NAMES[split]}. Put it in one, or remove the column `split`."
            )


def thinned_domains(samples: Samples, settings: Settings) -> dict[str, np.ndarray]:
    """Return each domain's images after `subset`. Data without domains is one unnamed domain."""
    keys = np.full(len(samples.labels), "") if samples.domains is None else samples.domains
    return {
        name: _subsample(samples, indices, name, settings)
        for name, indices in positions_by_value(keys).items()
    }


def _subsample(
    samples: Samples, indices: np.ndarray, domain: str, settings: Settings
) -> np.ndarray:
    indices = samples.in_order(indices)
    if settings.subset == 1:
        return indices
    if settings.splits_by_hash:
        return indices.compress(
            hash_units(samples, indices, settings.seed, "subset") < settings.subset
        )
    rng = derive_rng(settings.seed, "subset", domain)
    return indices.compress(sample_units(samples, indices, settings.subset, rng))


def take_target(domains: dict[str, np.ndarray], target: str) -> np.ndarray:
    """Remove the target from `domains`, and return its images."""
    if not target:
        return np.empty(0, np.int64)
    if "" in domains:
        raise InputError(f"the target '{target}' does not exist: {_NO_DOMAINS}")
    for name in domains:
        if name_key(name) == name_key(target):
            return domains.pop(name)
    raise InputError(
        f"the target '{target}' is not a domain of the data. {suggestion(target, domains)}"
    )


def _take_server_share(
    samples: Samples, domains: dict[str, np.ndarray], settings: Settings
) -> np.ndarray:
    """Remove the server's share of the images from `domains`, and return it."""
    drawn = [np.empty(0, np.int64)]
    if settings.server_fraction:
        for name, indices in domains.items():
            trainable = indices[~np.isin(samples.splits[indices], (VAL, TEST))]
            if len(trainable):
                rng = derive_rng(settings.seed, "server data", name)
                is_drawn = sample_units(samples, trainable, settings.server_fraction, rng)
                drawn.append(trainable[is_drawn])
    units = np.arange(len(samples.labels)) if samples.groups is None else samples.groups
    drawn_units = units[np.concatenate(drawn)]
    taken = [np.empty(0, np.int64)]
    for name, indices in domains.items():  # a drawn group is taken whole, from every domain
        is_taken = np.isin(units[indices], drawn_units)
        taken.append(indices[is_taken])
        domains[name] = indices[~is_taken]
    return np.concatenate(taken)


def _assign_clients(
    samples: Samples, domains: dict[str, np.ndarray], settings: Settings
) -> dict[str, np.ndarray]:
    """Return each client's images, as the setting `partition` assigns them."""
    if not domains:
        raise InputError(
            f"the target '{settings.target}' is the only domain, so none is left to train on."
        )
    if settings.partition.startswith("domain") and "" in domains:
        other = "iid or dirichlet" if samples.clients is None else "manifest, to keep its clients"
        raise InputError(
            f"the partition '{settings.partition}' cannot be made: {_NO_DOMAINS} Or set "
            f"`partition` to {other}."
        )
    if settings.partition == "domain":
        return domains
    if settings.partition == "domain-dirichlet":
        return _assign_within_domains(samples, domains, settings)
    pool = samples.in_order(np.concatenate(list(domains.values())))
    if settings.partition in ("dirichlet", "iid", "shards"):
        digits = max(2, len(str(settings.clients - 1)))
        names = [f"c{number:0{digits}}" for number in range(settings.clients)]
        return _apply_scheme(samples, pool, names, settings, "the data")
    if samples.clients is None:
        raise InputError("the partition 'manifest' needs a CSV manifest with a column `client`.")
    by_client = positions_by_value(samples.clients[pool])
    return {name: pool[positions] for name, positions in by_client.items() if name}


def _assign_within_domains(
    samples: Samples, domains: dict[str, np.ndarray], settings: Settings
) -> dict[str, np.ndarray]:
    per_domain, remainder = divmod(settings.clients, len(domains))
    if remainder:
        raise InputError(
            f"{settings.clients} clients cannot be shared evenly among {len(domains)} domains "
            f"({listing(domains)}). Make `clients` a multiple of {len(domains)}."
        )
    by_client: dict[str, np.ndarray] = {}
    for domain, pool in domains.items():
        names = [f"{domain}-{number}" for number in range(per_domain)]
        by_client |= _apply_scheme(samples, pool, names, settings, f"the domain '{domain}'")
    return by_client


def _apply_scheme(
    samples: Samples, pool: np.ndarray, names: list[str], settings: Settings, source: str
) -> dict[str, np.ndarray]:
    """Divide `pool` among the named clients. `source` names it in messages, and seeds the draw."""
    clients = len(names)
    min_samples = settings.min_samples
    if clients * min_samples > len(pool):
        raise InputError(
            f"{clients:,} clients with min-samples {min_samples} need {clients * min_samples:,} "
            f"images, and {source} has {len(pool):,}. Lower `clients` or `min-samples`."
        )
    unit, firsts = samples.units(pool)
    labels = samples.labels[firsts]
    rng = derive_rng(settings.seed, "partition", source)
    if settings.partition == "iid":
        owners = schemes.iid(len(labels), clients, rng)
    elif settings.partition == "shards":
        if clients * settings.shards > len(labels):
            raise InputError(
                f"{clients:,} clients with {settings.shards:,} shards each need more images than "
                f"the {len(labels):,} there are. Lower `clients` or `shards`."
            )
        owners = schemes.shards(labels, clients, settings.shards, rng)
    else:
        owners = schemes.dirichlet(labels, clients, settings.alpha, rng)
    owners = schemes.top_up(owners, labels, np.bincount(unit), clients, min_samples)
    positions = positions_by_value(owners[unit])
    return {name: pool[positions.get(str(number), pool[:0])] for number, name in enumerate(names)}
