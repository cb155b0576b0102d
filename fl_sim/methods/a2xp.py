import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import nn

from fl_sim.basics.errors import InputError
from fl_sim.methods.prompting import INITIAL_SPREAD, Prompting
from fl_sim.models.attention_statistics import describe_attention
from fl_sim.models.factory import create_network
from fl_sim.models.layers import layer_names, names_of
from fl_sim.models.mixer import MixedNetwork, Mixing
from fl_sim.models.prompts import Frame
from fl_sim.models.weights import load_weights
from fl_sim.protocol.plan import SERVER, Job
from fl_sim.settings.values import Count, Positive, Real
from fl_sim.training.feed import Feed, Reuse, weights_key
from fl_sim.training.phases import Phase, WiredPhase
from fl_sim.training.trainer import Trainer

_GAIN_LR_FACTOR = 100  # at the projections' rate, the gain could move by only a few percent


@dataclass(frozen=True)
class A2XP(Prompting):
    """An expert prompt for each source domain, mixed for each image by attention."""

    prompts: Literal["trained", "random"] = "trained"
    experts: Count | None = None
    mixing: Literal["attention", "constant", "random"] = "attention"
    activation: Literal["tanh", "softmax", "none"] = "tanh"
    temperature: Positive = 1.0
    normalize: bool = True
    gain: Annotated[Real, Field(ge=0)] = 0.0
    embedder: str = "resnet18"
    embedder_weights: str | None = None
    """By default pretrained, if the objective network is."""

    _defaults: ClassVar[Mapping[str, Any]] = {
        "partition": "domain",
        "val_fraction": 0.1,
        "rounds": 2,
        "lr": 1e-4,
        "local_epochs": 1,
    }

    def frozen(self, model: nn.Module) -> set[str]:
        return super().frozen(model) | names_of(model, [model.embedder])

    def _assemble(self, network: nn.Module, job: Job, pretrained: bool) -> nn.Module:
        sources = len(job.clients)
        if sources < 2:
            raise InputError(
                f"a2xp mixes several source domains, and '{job.clients[0]}' is the only one."
            )
        if (self.experts or 0) > sources:
            raise InputError(f"experts = {self.experts}, but there are {sources} source domains.")
        embedder = create_network(self.embedder, {}, 0, job.image_size)
        if pretrained and (weights := self._embedder_weights(job)):
            load_weights(embedder, weights, self.embedder)
        mixing = Mixing(
            self.mixing, self.activation, self.temperature, self.normalize, self.gain, self.experts
        )
        return MixedNetwork(network, Frame(job.image_size, self.width), sources, embedder, mixing)

    def _embedder_weights(self, job: Job) -> str:
        default = "pretrained" if job.settings.weights else ""
        return default if self.embedder_weights is None else self.embedder_weights

    def _weight_sources(self, job: Job) -> list[tuple[str, str]]:
        weights = self._embedder_weights(job)
        return super()._weight_sources(job) + ([(weights, self.embedder)] if weights else [])

    def _initialize(self, model: nn.Module) -> None:
        assert isinstance(model, MixedNetwork)
        super()._initialize(model)
        for expert in model.experts if self.prompts == "random" else ():
            nn.init.normal_(expert, std=INITIAL_SPREAD)

    def _phases(self, model: nn.Module, job: Job) -> list[Phase]:
        assert isinstance(model, MixedNetwork)
        experts = self._prompt_phase(model, "experts", 1, job.clients.index)
        before: list[Phase] = [
            self._head_phase(model),
            *([experts] if self.prompts == "trained" else []),
        ]
        return [
            *before,
            self._mixer_phase(model, job, experts, sum(phase.rounds for phase in before)),
        ]

    def _mixer_phase(
        self, model: MixedNetwork, job: Job, experts: WiredPhase, rounds_before: int
    ) -> WiredPhase:
        rounds, on_server = job.settings.rounds, bool(job.settings.server_data)
        trained = names_of(model, model.trained_in_mixing())
        needed = (
            trained
            | layer_names(model, "head")
            | names_of(model, list(model.experts)[: self.experts])
        )

        def mixes(client: str) -> bool:
            # When the server trains the mixer, a client sees no expert but its own.
            return client == SERVER or not on_server

        @cache
        def embeddings() -> Reuse:
            return Reuse(
                model.embedder,
                lambda images, z: model.classify_mixed(images(), z),
                f"{self.embedder} {weights_key(model.embedder)}",
            )

        def train(_: nn.Module, trainer: Trainer) -> None:
            progress = (trainer.round - rounds_before - 1) / max(1, rounds - 1)
            lr = trainer.lr * (0.1 + 0.9 * (1 + math.cos(math.pi * progress)) / 2)

            def optimizer(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
                factors = [_GAIN_LR_FACTOR if p is model.log_gain else 1 for p in parameters]
                return trainer.optimizer(
                    {"params": [p], "lr": f * lr} for p, f in zip(parameters, factors, strict=True)
                )

            trainer.fit(model, only=trained, optimizer=optimizer)

        def observe(client: str, feed: Feed) -> dict[str, list[float]]:
            if not mixes(client):
                return {}
            weights = model.expert_weights(feed.embeddings(model, embeddings()))
            return describe_attention(weights.cpu().double().numpy())

        def route(client: str) -> None:
            model.route = "mixed" if mixes(client) else job.clients.index(client)

        own = experts.receives
        assert own is not None
        return WiredPhase(
            "mixer",
            rounds,
            train=train,
            route=route,
            receives=lambda client: needed if mixes(client) else own(client),
            sends=lambda client: trained if mixes(client) else set(),
            reuse=lambda client: embeddings() if mixes(client) else None,
            observe=observe,
            on_server=on_server,
            scheduled=True,
            notice="" if on_server else _FEDERATED_NOTICE,
        )


_FEDERATED_NOTICE = (
    "the mixer is trained federated, so each client receives the other clients' prompts. "
    "With `server-data`, no expert leaves the server."
)
