"""The phases that every form of A2XP has: a common head, then experts, then their mixer."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fl_sim.models.attention_statistics import describe_attention
from fl_sim.models.layers import body_names, layer_names, names_of
from fl_sim.models.prompts import FrozenNetwork
from fl_sim.protocol.plan import SERVER
from fl_sim.training.data_loader import BatchLoader
from fl_sim.training.feature_cache import FeatureCache, cache_backbone, weights_key
from fl_sim.training.phases import InternalPhase, Outline, Work
from fl_sim.training.trainer import Trainer
from fl_sim.utils.errors import InputError

_FEDERATED_NOTICE = (
    "the mixer is trained federated, so each client receives the other clients' prompts. "
    "With `server-data`, no expert leaves the server."
)


def require_sources(domains: list[str]) -> None:
    if len(set(domains)) < 2:
        raise InputError(f"a2xp mixes several source domains, and '{domains[0]}' is the only one.")


def head_phase(model: FrozenNetwork, rounds: int, lr: float) -> InternalPhase:
    """Make the phase that trains one shared head, on images with no prompt."""
    head = layer_names(model, "head")
    network = model.network
    features = cache(lambda: cache_backbone(network, weights_key(network, body_names(network))))

    def train(_: nn.Module, trainer: Trainer) -> None:
        trainer.fit(model, only=head, epochs=1, optimizer=partial(trainer.optimizer, lr=lr))

    return InternalPhase(
        "head",
        rounds,
        train=train,
        route=lambda _: setattr(model, "route", "plain"),
        receives=lambda _: head,
        sends=lambda _: head,
        feature_cache=lambda _: features(),
        fits_head=True,
    )


def experts_phase(
    model: Any,
    name: str,
    rounds: int,
    expert_of: Callable[[str], int],
    steps: int,
    optimizer: Callable[[list[nn.Parameter]], Optimizer],
) -> InternalPhase:
    """Make the phase in which a client trains one expert against the fixed head, and uploads it.

    `expert_of` maps a client's name to the index of its expert.
    """
    head = layer_names(model, "head")

    def own_expert(client: str) -> set[str]:
        return names_of(model, [model.experts[expert_of(client)]])

    def train(_: nn.Module, trainer: Trainer) -> None:
        trainer.fit(model, only=own_expert(trainer.client), steps=steps, optimizer=optimizer)

    return InternalPhase(
        name,
        rounds,
        train=train,
        route=lambda client: setattr(model, "route", expert_of(client)),
        receives=lambda client: head | own_expert(client),
        sends=own_expert,
        everyone=True,
    )


def mixer_phase(
    model: Any,
    run: Outline,
    rounds: int,
    expert_names: set[str],
    mixer_names: set[str],
    train: Work,
    feature_cache: Callable[[str], FeatureCache],
    scheduled: bool,
) -> InternalPhase:
    """Make the phase that trains the mixer, on the server if there is `server-data`.

    A client then receives no expert but its own. Otherwise clients train the mixer, and need all.
    """
    head = layer_names(model, "head")
    on_server = bool(run.settings.server_data)

    def mixes(client: str) -> bool:
        return client == SERVER or not on_server

    def route(client: str) -> None:
        model.route = "mixed" if mixes(client) else run.clients.index(client)

    def receives(client: str) -> set[str]:
        if mixes(client):
            return head | expert_names | mixer_names
        return head | names_of(model, [model.experts[run.clients.index(client)]])

    def observe(client: str, loader: BatchLoader) -> dict[str, list[float]]:
        if not mixes(client):
            return {}
        weights = model.expert_weights(loader.embeddings(model, feature_cache(client)))
        return describe_attention(weights.cpu().double().numpy())

    return InternalPhase(
        "mixer",
        rounds,
        train=train,
        route=route,
        receives=receives,
        sends=lambda client: mixer_names if mixes(client) else set(),
        feature_cache=lambda client: feature_cache(client) if mixes(client) else None,
        observe=observe,
        on_server=on_server,
        scheduled=scheduled,
        notice="" if on_server else _FEDERATED_NOTICE,
    )
