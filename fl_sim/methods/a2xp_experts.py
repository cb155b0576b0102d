"""A2XP with experts that can move the network, and a mixer that is trained for an unseen domain."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fl_sim.methods.expert_phases import experts_phase, head_phase, mixer_phase, require_sources
from fl_sim.methods.linear_probe import PROBE_LR, PROBE_ROUNDS
from fl_sim.models.experts import ExpertMixture, Frames, Keys, Prefixes
from fl_sim.models.layers import classifier, layer_names, names_of
from fl_sim.protocol.plan import POOL, SERVER
from fl_sim.settings.fields import Settings
from fl_sim.settings.values import Count, Positive, Real
from fl_sim.training.data_loader import BatchLoader, FeatureCache
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.phases import InternalPhase, Outline, Phase
from fl_sim.training.trainer import Trainer
from fl_sim.utils.errors import InputError
from fl_sim.utils.names import name_key

_DEFAULTS = {
    "partition": "domain",
    "val_fraction": 0.1,
    "head_init": "closed-form",
    "rounds": 1,
    "lr": 0.03,
    "local_epochs": 1,
}
_PATIENCE = 3


@dataclass(frozen=True)
class Experts(Method):
    """Each client trains an expert against the closed-form head, which stays as it is."""

    form: str = ""
    expert_steps: Count = 30
    expert_lr: Positive = 1e-3
    prompts: Literal["trained", "random", "averaged"] = "trained"
    """The controls: untrained experts, or one that all train, for `expert_steps` in each round."""
    mixing: Literal["attention", "constant", "chosen"] = "attention"
    """`chosen` scores equal weights before it trains attention, and `patience` keeps the better."""
    temperature: Positive = 1.0

    allowed_speedups = SPEEDUPS
    supports_secure_aggregation = False

    @property
    def default_settings(self) -> Mapping[str, Any]:  # type: ignore[override]
        return _DEFAULTS | ({"patience": _PATIENCE} if self._chooses else {})

    @property
    def _chooses(self) -> bool:
        return self.mixing == "chosen" and self.prompts != "averaged"

    def kind(self, network: nn.Module, run: Outline, times: int) -> Prefixes | Frames:
        """Of experts that are so many times their usual size, if they can be."""
        raise NotImplementedError

    def frozen(self, model: nn.Module) -> set[str]:
        return names_of(model, [model.network]) - layer_names(model, "head")

    def check_settings(self, settings: Settings) -> None:
        if settings.head_init != "closed-form":
            raise InputError(f"a2xp with form={self.form} needs `head-init` closed-form.")
        if settings.scope == "alone":
            raise InputError(
                "a client that is alone has no other experts to mix. The report of a federated "
                "run shows each expert on its own domain."
            )
        if self._chooses and settings.eval_every > 1:
            raise InputError("mixing=chosen compares the mixer's rounds. Leave out `eval-every`.")
        if self.prompts == "averaged" and settings.server_data:
            raise InputError("prompts=averaged has no mixer to train. Leave out `server-data`.")

    def build_for_run(self, network: nn.Module, run: Outline, pretrained: bool) -> nn.Module:
        require_sources(_domains_of_experts(run))
        sources = len(run.clients)
        if self.prompts == "averaged":
            return ExpertMixture(network, self.kind(network, run, sources), 1, None)
        width = classifier(network).get_parameter("weight").shape[1]
        keys = Keys(sources, width, self.temperature) if self.mixing != "constant" else None
        return ExpertMixture(network, self.kind(network, run, 1), sources, keys)

    def initialize_shared(self, model: nn.Module) -> None:
        assert isinstance(model, ExpertMixture)
        # As far as Adam would go in as many steps of random sign.
        spread = self.expert_lr * self.expert_steps**0.5
        for parameter in model.experts.parameters() if self.prompts == "random" else ():
            parameter.detach().add_(torch.randn_like(parameter), alpha=spread)

    def plan_phases(self, model: nn.Module, run: Outline) -> list[Phase]:
        assert isinstance(model, ExpertMixture)
        head = head_phase(model, PROBE_ROUNDS, PROBE_LR)
        adam = partial(torch.optim.Adam, lr=self.expert_lr)
        training = partial(experts_phase, model, steps=self.expert_steps, optimizer=adam)
        if self.prompts == "averaged":
            return [head, training("averaged", run.settings.rounds, lambda _: 0)]
        experts = [training("experts", 1, run.clients.index)] if self.prompts == "trained" else []
        return [head, *experts, _blinded_mixer(model, run, head, idle=int(self._chooses))]


@dataclass(frozen=True)
class PrefixExperts(Experts):
    hidden: Annotated[Count, Field(le=65536)] = 32
    scale: Annotated[Real, Field(gt=0)] = 1.5
    depth: Count | None = None

    def kind(self, network: nn.Module, run: Outline, times: int) -> Prefixes:
        return Prefixes(network, times * self.hidden, self.scale, self.depth)


@dataclass(frozen=True)
class FrameExperts(Experts):
    expert_lr: Positive = 0.03
    width: Count | None = None

    def kind(self, network: nn.Module, run: Outline, times: int) -> Frames:
        return Frames(run.image_size, self.width)


def _blinded_mixer(
    model: ExpertMixture, run: Outline, head: InternalPhase, idle: int
) -> InternalPhase:
    """An unseen domain has no expert of its own, so in training and validation no image has.

    In its first `idle` rounds it trains nothing, so that equal weights are scored.
    """
    trained, count = names_of(model, [model.keys]), len(model.experts)

    def finish(images: Any, rows: Tensor) -> Tensor:
        weights = model.expert_weights(rows[:, :-count], visible=rows[:, -count:])
        return model.classify_mixed(images(), weights)

    def feature_cache(client: str) -> FeatureCache:
        # The query is the feature that the head was solved from, so it is on disk already.
        plain = head.feature_cache(client) if head.feature_cache and trained else None
        queries = plain or FeatureCache(model.embed, finish)
        return replace(queries, finish=finish, beside=partial(_visible, client))

    def train(_: nn.Module, trainer: Trainer) -> None:
        if trained and trainer.round_in_phase > idle:
            trainer.fit(model, only=trained)

    rounds, mixed = idle + run.settings.rounds if trained else 1, names_of(model, [model.experts])
    return mixer_phase(model, run, rounds, mixed, trained, train, feature_cache, scheduled=False)


def _domains_of_experts(run: Outline) -> list[str]:
    if run.settings.partition == "domain-dirichlet" and not run.settings.federation:
        return [client.rpartition("-")[0] for client in run.clients]
    return list(run.clients)


def _visible(party: str, loader: BatchLoader) -> np.ndarray:
    """Shaped (images, experts): 0 where the expert is of the image's own domain, but in a test."""
    run, domains = loader.job, _domains_of_experts(loader.job)
    if loader.split == "test":
        return np.ones((len(loader), len(domains)), np.float32)
    if party in (SERVER, POOL):
        own = loader.column("client" if run.settings.partition == "manifest" else "domain")
    else:
        own = [domains[run.clients.index(party)]] * len(loader)
    keys = [np.array([name_key(name) for name in names]) for names in (own, domains)]
    visible: np.ndarray = keys[0][:, None] != keys[1]
    return visible.astype(np.float32)
