"""The whole split: who holds which images, and what each does with them."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fl_sim.data.partitions import schemes
from fl_sim.data.partitions.holdout import hold_out, lots, set_aside
from fl_sim.data.partitions.partition_file import apply_partition_file
from fl_sim.data.partitions.samples import (
    SPLIT_NAMES,
    TEST,
    UNDECIDED,
    VAL,
    ClientSplit,
    Samples,
    members,
)
from fl_sim.protocol.plan import SERVER
from fl_sim.settings.fields import PARTITIONS, Settings
from fl_sim.utils import limits
from fl_sim.utils.errors import InputError, listing, suggestion
from fl_sim.utils.names import name_key
from fl_sim.utils.seeds import derive_rng

_DEALT_BY_LABEL = ("dirichlet", "domain-dirichlet", "shards")


@dataclass(frozen=True)
class Partition:
    clients: dict[str, ClientSplit]
    server: ClientSplit
    """What `server-data` set aside, as train and val, and the target domain as test."""


def partition(samples: Samples, settings: Settings) -> Partition:
    if settings.partition not in PARTITIONS:
        samples = apply_partition_file(samples, Path(settings.partition))
    refuse_straddling_groups(samples)
    if settings.partition not in _DEALT_BY_LABEL:
        samples = _blinded(samples, settings)
    domains = thinned_domains(samples, settings)
    target = take_target(domains, settings.target)
    if samples.groups is not None and len(target) and domains:
        in_sources = samples.groups[np.concatenate(list(domains.values()))]
        if len(both := np.intersect1d(samples.groups[target], in_sources)):
            raise InputError(
                f"the group '{both[0]}' has images in both the target and a source domain, so it "
                "would be trained on and tested. Remove it from one."
            )
    for_server = _take_server_share(samples, domains, settings)
    held = _deal(samples, domains, settings)
    if len(held) > limits.CLIENTS:
        raise InputError(f"the split has {len(held):,} clients; the limit is {limits.CLIENTS:,}.")
    group_sides: dict[str, int] = {}
    clients = {
        name: split_client(samples, held[name], name, settings, group_sides)
        for name in sorted(held)
    }
    if not any(len(split.test) for split in clients.values()):
        raise InputError("no client has a test image. Give each more images: raise `min-samples`.")
    server = split_server(samples, for_server, settings)
    return Partition(clients, replace(server, test=target))


def partition_site(samples: Samples, name: str, settings: Settings) -> ClientSplit:
    """A real site's split: the one that a simulation gives the domain of that name."""
    refuse_straddling_groups(samples := _blinded(samples, settings))
    held = _thin(samples, np.arange(len(samples.labels)), name, settings)
    return split_client(samples, held, name, settings, {})


def _blinded(samples: Samples, settings: Settings) -> Samples:
    """Images are drawn in the order of their labels, so a test label can move a training image."""
    if not settings.blind_split:
        return samples
    return replace(samples, labels=np.where(samples.splits == TEST, 0, samples.labels + 1))


def split_client(
    samples: Samples, held: np.ndarray, name: str, settings: Settings, group_sides: dict[str, int]
) -> ClientSplit:
    if len(held) < settings.min_samples:
        raise InputError(
            f"client '{name}' has {len(held)} images, fewer than min-samples "
            f"({settings.min_samples}). Give it more, or lower `min-samples`."
        )
    # Where the source names the test images, none is taken from those that it calls train.
    prescribed_test = UNDECIDED not in samples.splits[held] and TEST in samples.splits
    split = hold_out(samples, held, name, settings, group_sides, test=not prescribed_test)
    if not len(split.train):
        raise InputError(
            f"client '{name}' has no training images: all {len(held)} are val or test."
        )
    return split


def split_server(samples: Samples, held: np.ndarray, settings: Settings) -> ClientSplit:
    """The server trains on its own images and validates on some; it tests on the target alone."""
    split = hold_out(samples, held, SERVER, settings, {}, test=False)
    return replace(split, test=held[:0])


def refuse_straddling_groups(samples: Samples) -> None:
    if samples.groups is None:
        return
    sides: dict[str, int] = {}
    for group, side in zip(samples.groups.tolist(), samples.splits.tolist(), strict=True):
        if side != UNDECIDED and sides.setdefault(group, side) != side:
            raise InputError(
                f"the group '{group}' has images in both {SPLIT_NAMES[sides[group]]} and "
                f"{SPLIT_NAMES[side]}. Put it in one, or remove the column `split`."
            )


def thinned_domains(samples: Samples, settings: Settings) -> dict[str, np.ndarray]:
    """Each domain's images after `subset`. Data without domains is one domain, named ""."""
    keys = np.full(len(samples.labels), "") if samples.domains is None else samples.domains
    return {name: _thin(samples, held, name, settings) for name, held in members(keys).items()}


def _thin(samples: Samples, held: np.ndarray, domain: str, settings: Settings) -> np.ndarray:
    held = samples.in_order(held)
    if settings.subset == 1:
        return held
    if settings.epsilon:
        return held.compress(lots(samples, held, settings.seed, "subset") < settings.subset)
    rng = derive_rng(settings.seed, "subset", domain)
    return held.compress(set_aside(samples, held, settings.subset, rng))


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
    taken = [np.empty(0, np.int64)]
    if settings.server_fraction:
        for name, held in domains.items():
            trainable = held[~np.isin(samples.splits[held], (VAL, TEST))]
            if len(trainable):
                rng = derive_rng(settings.seed, "server data", name)
                taken.append(
                    trainable[set_aside(samples, trainable, settings.server_fraction, rng)]
                )
    units = np.arange(len(samples.labels)) if samples.groups is None else samples.groups
    chosen, taken = units[np.concatenate(taken)], taken[:1]
    for name, held in domains.items():  # a chosen group goes whole, from every domain
        goes = np.isin(units[held], chosen)
        taken.append(held[goes])
        domains[name] = held[~goes]
    return np.concatenate(taken)


_NO_DOMAINS = (
    "the data has no domains. Use <domain>/<class>/ folders, or a manifest with a column `domain`."
)


def _deal(
    samples: Samples, domains: dict[str, np.ndarray], settings: Settings
) -> dict[str, np.ndarray]:
    if not domains:
        raise InputError(
            f"the target '{settings.target}' is the only domain, so none is left to train on."
        )
    if settings.partition.startswith("domain") and "" in domains:
        raise InputError(f"the partition '{settings.partition}' cannot be made: {_NO_DOMAINS}")
    if settings.partition == "domain":
        return domains
    if settings.partition == "domain-dirichlet":
        return _deal_within_domains(samples, domains, settings)
    pool = samples.in_order(np.concatenate(list(domains.values())))
    if settings.partition in ("dirichlet", "iid", "shards"):
        digits = max(2, len(str(settings.clients - 1)))
        names = [f"c{number:0{digits}}" for number in range(settings.clients)]
        return _draw(samples, pool, names, settings, "the data")
    if samples.clients is None:
        raise InputError("the partition 'manifest' needs a CSV manifest with a column `client`.")
    return {name: pool[at] for name, at in members(samples.clients[pool]).items() if name}


def _deal_within_domains(
    samples: Samples, domains: dict[str, np.ndarray], settings: Settings
) -> dict[str, np.ndarray]:
    each, rest = divmod(settings.clients, len(domains))
    if rest:
        raise InputError(
            f"{settings.clients} clients cannot be shared evenly among {len(domains)} domains "
            f"({listing(domains)}). Make `clients` a multiple of {len(domains)}."
        )
    held: dict[str, np.ndarray] = {}
    for domain, pool in domains.items():
        names = [f"{domain}-{number}" for number in range(each)]
        held |= _draw(samples, pool, names, settings, f"the domain '{domain}'")
    return held


def _draw(
    samples: Samples, pool: np.ndarray, names: list[str], settings: Settings, source: str
) -> dict[str, np.ndarray]:
    clients, least = len(names), settings.min_samples
    if clients * least > len(pool):
        raise InputError(
            f"{clients:,} clients with min-samples {least} need {clients * least:,} images, and "
            f"{source} has {len(pool):,}. Lower `clients` or `min-samples`."
        )
    unit, firsts = samples.units(pool)
    labels, rng = samples.labels[firsts], derive_rng(settings.seed, "partition", source)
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
    owners = schemes.top_up(owners, labels, np.bincount(unit), clients, least)
    positions = members(owners[unit])
    return {name: pool[positions.get(str(number), pool[:0])] for number, name in enumerate(names)}
