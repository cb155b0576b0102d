"""The base class of the client samplers, and the drawing of one round's clients."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fl_sim.protocol.plan import Plan
from fl_sim.settings.registries import Registry
from fl_sim.utils.errors import RunError, describe_exception, listing
from fl_sim.utils.seeds import derive_rng


@dataclass(frozen=True)
class ClientSampler:
    """The base of every client sampler. With nothing overridden, it draws clients uniformly.

    A subclass is a frozen dataclass, and its fields are its `client-sampler-args`. It keeps no
    state, and draws only from the `rng` that it is given, so that a run resumes exactly.
    """

    def select(
        self, round: int, clients: Mapping[str, int], count: int, rng: np.random.Generator
    ) -> Iterable[str]:
        """Choose a round's clients.

        Args:
            round: The round's number, from 1.
            clients: Each client's number of training images, in the order of their names.
            count: The number of clients that the setting `fraction` asks for.
            rng: A generator that the run's seed and the round have seeded.

        Returns:
            The names of any number of clients, each at most once.
        """
        names = list(clients)
        return [names[i] for i in rng.permutation(len(names))[:count]]

    def drops_out(self, round: int, client: str, rng: np.random.Generator) -> bool:
        """Say whether a selected client downloads the model, and then neither trains nor uploads.

        Args:
            round: The round's number, from 1.
            client: The client's name.
            rng: A generator that the run's seed, the round and the client have seeded.

        Returns:
            False by default. Such a client is no failure, and does not count against `quorum`.
        """
        return False

    def work(self, round: int, client: str, rng: np.random.Generator) -> float:
        """Say how much of its training a client gets done.

        Args:
            round: The round's number, from 1.
            client: The client's name.
            rng: A generator that the run's seed, the round and the client have seeded.

        Returns:
            The share of its usual steps, above 0 and at most 1. Steps are rounded up.
        """
        return 1.0


client_samplers = Registry("client_sampler", ClientSampler, {"uniform": ClientSampler})


class Participants(NamedTuple):
    """The parties of one round."""

    work: dict[str, float]
    """Those that train, each with the share of its steps that it takes."""
    dropped: list[str]


def participants(plan: Plan, server_round: int) -> Participants:
    """Draw a round's parties. A phase that needs every client, or none, asks no sampler."""
    settings, (phase, _) = plan.settings, plan.phase_at(server_round)
    is_sampled = settings.scope == "federated" and not (phase.everyone or phase.on_server)
    if client_samplers.is_built_in(settings) or not is_sampled:
        return Participants(dict.fromkeys(plan.sample(server_round), 1.0), [])
    name = settings.client_sampler
    if client_samplers.code(settings, plan.sampler_root, as_loaded=True) != plan.sampler_code:
        raise RunError(f"the client sampler {name} has changed since this run began.")
    sampler = client_samplers.create(settings, plan.sampler_root)
    try:
        return _ask(sampler, plan, server_round)
    except Exception as error:  # a user's sampler may raise anything
        raise RunError(
            f"the client sampler {name} failed in round {server_round}: {describe_exception(error)}"
        ) from error


def _ask(sampler: ClientSampler, plan: Plan, server_round: int) -> Participants:
    seed = plan.settings.seed
    sizes = {name: plan.training_images(name) for name in sorted(plan.split_sizes)}
    rng = derive_rng(seed, "sample", server_round)
    selected = sorted(map(str, sampler.select(server_round, sizes, plan.clients_per_round, rng)))
    unknown = [name for name in selected if name not in sizes]
    if unknown:
        raise ValueError(f"`select` must return clients' names, unlike {listing(unknown)}")
    if len(set(selected)) < len(selected):
        raise ValueError("`select` returned a client twice")
    work, dropped = {}, []
    for name in selected:
        rng = derive_rng(seed, "drop", server_round, name)
        drops_out = sampler.drops_out(server_round, name, rng)
        if drops_out not in (True, False):
            raise ValueError(f"`drops_out` must return True or False, and returned {drops_out!r}")
        if drops_out:
            dropped.append(name)
            continue
        rng = derive_rng(seed, "work", server_round, name)
        work[name] = float(sampler.work(server_round, name, rng))
        if not 0 < work[name] <= 1:
            raise ValueError(f"`work` must be above 0 and at most 1, and is {work[name]:g}")
    return Participants(work, dropped)
