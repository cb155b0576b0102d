"""Our forms of A2XP, with stronger experts and a mixer that is trained for an unseen domain."""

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
from fl_sim.models.experts import ExpertMixture, Frames, Keys, Prefixes, query_width
from fl_sim.models.layers import layer_names, names_of
from fl_sim.protocol.plan import POOL, SERVER
from fl_sim.settings.fields import Settings
from fl_sim.settings.values import Count, Positive, Real
from fl_sim.tasks.registry import task_for
from fl_sim.training.data_loader import BatchLoader
from fl_sim.training.feature_cache import FeatureCache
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
    """The base of the forms `prefix` and `frame`, which depart from the A2XP paper.

    Each client trains an expert against the closed-form head, which stays as it is. The head, the
    experts and the mixer's keys are shared, the network is frozen, and nothing is private.
    """

    form: str = ""
    expert_steps: Count = 30
    expert_lr: Positive = 1e-3
    prompts: Literal["trained", "random", "averaged"] = "trained"
    """Two controls: `random` experts are untrained, and `averaged` has all the clients train one
    expert, for `expert_steps` in each round."""
    mixing: Literal["attention", "constant", "chosen"] = "attention"
    """`chosen` scores equal weights before it trains attention, and `patience` keeps the better."""
    temperature: Positive = 1.0

    allowed_speedups = SPEEDUPS
    supports_secure_aggregation = False

    @property
    def default_settings(self) -> Mapping[str, Any]:  # type: ignore[override]
        return _DEFAULTS | {"patience": _PATIENCE} if self._chooses else _DEFAULTS

    @property
    def _chooses(self) -> bool:
        return self.mixing == "chosen" and self.prompts != "averaged"

    def expert_type(self, network: nn.Module, run: Outline, size_factor: int) -> Prefixes | Frames:
        """Make the module that defines the experts, `size_factor` times as large if it can."""
        raise NotImplementedError

    def frozen(self, model: nn.Module) -> set[str]:
        return names_of(model, [model.network]) - layer_names(model, "head")

    def check_settings(self, settings: Settings) -> None:
        if settings.head_init != "closed-form" and task_for(settings).has_closed_form_head:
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
        require_sources(_expert_domains(run))
        sources = len(run.clients)
        if self.prompts == "averaged":
            return ExpertMixture(network, self.expert_type(network, run, sources), 1, None)
        width = query_width(network)
        keys = Keys(sources, width, self.temperature) if self.mixing != "constant" else None
        return ExpertMixture(network, self.expert_type(network, run, 1), sources, keys)

    def initialize_shared(self, model: nn.Module) -> None:
        assert isinstance(model, ExpertMixture)
        if self.prompts == "random":
            # Adam would move this far in as many steps of random sign.
            std = self.expert_lr * self.expert_steps**0.5
            for parameter in model.experts.parameters():
                parameter.detach().add_(torch.randn_like(parameter), alpha=std)

    def plan_phases(self, model: nn.Module, run: Outline) -> list[Phase]:
        assert isinstance(model, ExpertMixture)
        head = head_phase(model, PROBE_ROUNDS, PROBE_LR)
        adam = partial(torch.optim.Adam, lr=self.expert_lr)
        training = partial(experts_phase, model, steps=self.expert_steps, optimizer=adam)
        if self.prompts == "averaged":
            return [head, training("averaged", run.settings.rounds, lambda _: 0)]
        experts = [training("experts", 1, run.clients.index)] if self.prompts == "trained" else []
        return [
            head,
            *experts,
            _leave_one_domain_out_phase(model, run, head, idle_rounds=int(self._chooses)),
        ]


@dataclass(frozen=True)
class PrefixExperts(Experts):
    """The form `prefix`, in which an expert is a set of FedPerfix adapters."""

    hidden: Annotated[Count, Field(le=65536)] = 32
    scale: Annotated[Real, Field(gt=0)] = 1.5
    depth: Count | None = None

    segmentation = True

    def expert_type(self, network: nn.Module, run: Outline, size_factor: int) -> Prefixes:
        return Prefixes(network, size_factor * self.hidden, self.scale, self.depth)


@dataclass(frozen=True)
class FrameExperts(Experts):
    """The form `frame`, in which an expert is a pixel prompt."""

    expert_lr: Positive = 0.03
    width: Count | None = None

    def expert_type(self, network: nn.Module, run: Outline, size_factor: int) -> Frames:
        return Frames(run.image_size, self.width)


def _leave_one_domain_out_phase(
    model: ExpertMixture, run: Outline, head: InternalPhase, idle_rounds: int
) -> InternalPhase:
    """Make the mixer's phase, which hides from each image the experts of its own domain.

    An unseen domain has no expert either, so training and validation then resemble it. The first
    `idle_rounds` train nothing, so that equal weights are scored.
    """
    trained = names_of(model, [model.keys])
    count = len(model.experts)

    def finish(load_images: Any, rows: Tensor) -> Tensor:
        # Each row is an embedding, followed by the columns of `_visible_experts`.
        weights = model.expert_weights(rows[:, :-count], visible=rows[:, -count:])
        return model.classify_mixed(load_images(), weights)

    def feature_cache(client: str) -> FeatureCache:
        # The query is the feature that the head was solved from, so it is on disk already.
        plain = head.feature_cache(client) if head.feature_cache and trained else None
        queries = plain or FeatureCache(model.embed, finish)
        if queries.token_bytes:  # a decoder reads every token, and a query is their mean
            queries = FeatureCache(model.embed, finish, f"{queries.key} queries")
        return replace(queries, finish=finish, extra_columns=partial(_visible_experts, client))

    def train(_: nn.Module, trainer: Trainer) -> None:
        if trained and trainer.round_in_phase > idle_rounds:
            trainer.fit(model, only=trained)

    rounds = idle_rounds + run.settings.rounds if trained else 1
    mixed = names_of(model, [model.experts])
    return mixer_phase(model, run, rounds, mixed, trained, train, feature_cache, scheduled=False)


def _expert_domains(run: Outline) -> list[str]:
    if run.settings.partition == "domain-dirichlet" and not run.settings.federation:
        return [client.rpartition("-")[0] for client in run.clients]
    return list(run.clients)


def _visible_experts(party: str, loader: BatchLoader) -> np.ndarray:
    """Flag the experts that each image may use: all in the test split, else other domains'."""
    job = loader.job
    domains = _expert_domains(Outline.of(job))
    if loader.split == "test":
        return np.ones((len(loader), len(domains)), np.float32)
    if party in (SERVER, POOL):
        image_domains = loader.column(
            "client" if job.settings.partition == "manifest" else "domain"
        )
    else:
        image_domains = [domains[job.clients.index(party)]] * len(loader)
    image_keys = np.array([name_key(name) for name in image_domains])
    expert_keys = np.array([name_key(name) for name in domains])
    visible: np.ndarray = image_keys[:, None] != expert_keys
    return visible.astype(np.float32)
