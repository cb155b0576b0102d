"""A2XP as its paper has it, with pixel prompts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import nn

from fl_sim.methods.expert_phases import mixer_phase, require_sources
from fl_sim.methods.prompting import INITIAL_SCALE, Prompting
from fl_sim.models.factory import create_network
from fl_sim.models.layers import names_of
from fl_sim.models.mixer import MixedNetwork, Mixing
from fl_sim.models.prompts import Frame
from fl_sim.models.weights import load_weights
from fl_sim.settings.values import Count, Positive, Real
from fl_sim.training.feature_cache import FeatureCache, weights_key
from fl_sim.training.phases import InternalPhase, Outline, Phase
from fl_sim.training.trainer import Trainer
from fl_sim.utils.errors import InputError

_GAIN_LR_FACTOR = 100  # at the projections' rate, the gain could move by only a few percent


@dataclass(frozen=True)
class A2XP(Prompting):
    """A2XP: a prompt for each source domain, mixed for each image by attention.

    It follows "A2XP: Towards Private Domain Generalization". Its phases train a head, then each
    client's expert prompt, then the mixer. All three are shared tensors, and none is private. The
    network and the embedder are frozen.
    """

    form: Literal["paper", "prefix", "frame"] | None = None
    """This class is the form `paper`. The registry finds the others in a2xp_experts.py."""
    prompts: Literal["trained", "random"] = "trained"
    experts: Count | None = None
    """How many of the experts are mixed. By default, all are."""
    mixing: Literal["attention", "constant", "random"] = "attention"
    activation: Literal["tanh", "softmax", "none"] = "tanh"
    temperature: Positive = 1.0
    normalize: bool = True
    gain: Annotated[Real, Field(ge=0)] = 0.0
    embedder: str = "resnet18"
    """The frozen network that embeds images and prompts for the attention."""
    embedder_weights: str | None = None
    """The embedder's weights. By default it is pretrained if the classifying network is."""

    default_settings: ClassVar[Mapping[str, Any]] = {
        "partition": "domain",
        "val_fraction": 0.1,
        "rounds": 2,
        "lr": 1e-4,
        "local_epochs": 1,
    }

    def frozen(self, model: nn.Module) -> set[str]:
        return super().frozen(model) | names_of(model, [model.embedder])

    def build_for_run(self, network: nn.Module, run: Outline, pretrained: bool) -> nn.Module:
        sources = len(run.clients)
        require_sources(list(run.clients))
        if (self.experts or 0) > sources:
            raise InputError(f"experts = {self.experts}, but there are {sources} source domains.")
        embedder = create_network(self.embedder, {}, 0, run.image_size)
        weights = self._embedder_weights(run)
        if pretrained and weights:
            load_weights(embedder, weights, self.embedder)
        mixing = Mixing(
            self.mixing, self.activation, self.temperature, self.normalize, self.gain, self.experts
        )
        return MixedNetwork(network, Frame(run.image_size, self.width), sources, embedder, mixing)

    def _embedder_weights(self, run: Outline) -> str:
        default = "pretrained" if run.settings.weights else ""
        return default if self.embedder_weights is None else self.embedder_weights

    def pretrained_weights(self, run: Outline) -> list[tuple[str, str]]:
        sources = super().pretrained_weights(run)
        weights = self._embedder_weights(run)
        if weights:
            sources.append((weights, self.embedder))
        return sources

    def initialize_shared(self, model: nn.Module) -> None:
        assert isinstance(model, MixedNetwork)
        super().initialize_shared(model)
        if self.prompts == "random":
            for expert in model.experts:
                nn.init.normal_(expert, std=INITIAL_SCALE)

    def plan_phases(self, model: nn.Module, run: Outline) -> list[Phase]:
        assert isinstance(model, MixedNetwork)
        phases: list[Phase] = [self.plan_head_phase(model)]
        if self.prompts == "trained":
            phases.append(self.plan_prompt_phase(model, "experts", 1, run.clients.index))
        phases.append(self._mixer_phase(model, run))
        return phases

    def _mixer_phase(self, model: MixedNetwork, run: Outline) -> InternalPhase:
        rounds = run.settings.rounds
        trained = names_of(model, model.trained_in_mixing())

        @cache
        def embeddings() -> FeatureCache:
            return FeatureCache(
                model.embedder,
                lambda load_images, embedded: model.classify_mixed(load_images(), embedded),
                f"{self.embedder} {weights_key(model.embedder)}",
            )

        def train(_: nn.Module, trainer: Trainer) -> None:
            # A cosine over the rounds, from `lr` down to a tenth of it.
            progress = (trainer.round_in_phase - 1) / max(1, rounds - 1)
            lr = trainer.lr * (0.1 + 0.9 * (1 + math.cos(math.pi * progress)) / 2)

            def optimizer(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
                groups = []
                for parameter in parameters:
                    factor = _GAIN_LR_FACTOR if parameter is model.log_gain else 1
                    groups.append({"params": [parameter], "lr": factor * lr})
                return trainer.optimizer(groups)

            trainer.fit(model, only=trained, optimizer=optimizer)

        mixed = names_of(model, list(model.experts)[: self.experts])
        return mixer_phase(
            model, run, rounds, mixed, trained, train, lambda _: embeddings(), scheduled=True
        )
