"""One model in memory, on which a process trains and evaluates one client after another."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fl_sim.data.preprocessing import Preprocessor
from fl_sim.data.selections import ClientData
from fl_sim.models.devices import is_unrepeatable, repeatable_kernels, seed_device
from fl_sim.models.factory import preprocessing
from fl_sim.models.layers import backbone_names
from fl_sim.protocol.evaluation import Evaluation
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import POOL, SERVER, RoundInfo
from fl_sim.training.bag_loader import loader_for
from fl_sim.training.client_weights import ClientWeights
from fl_sim.training.context import TrainingContext
from fl_sim.training.data_loader import BatchLoader
from fl_sim.training.dp_sgd import check_dp_support
from fl_sim.training.evaluator import Evaluator
from fl_sim.training.feature_cache import FeatureCache
from fl_sim.training.logged_values import LoggedValues
from fl_sim.training.method import Method
from fl_sim.training.model_building import (
    assign_roles,
    build_model,
    build_phases,
    implied_values,
    initialize,
    is_built_in,
    roles_in_scope,
)
from fl_sim.training.phases import InternalPhase
from fl_sim.training.privacy_costs import dp_sgd_for
from fl_sim.training.schedules import Cosine
from fl_sim.training.scoring import Logits, score
from fl_sim.training.speedups import Speedups
from fl_sim.training.step import untrained_norms
from fl_sim.training.trainer import Trainer
from fl_sim.utils.seeds import derive_rng, derive_seed

log = logging.getLogger("fl_sim")

T = TypeVar("T")


class TrainingResult(NamedTuple):
    trainer: Trainer
    non_finite: int
    """How many outputs or gradients DP-SGD counted as zero, because they were not finite."""
    logged: dict[str, float]


class ModelRunner:
    """The runner of a method's phases, on whichever client's tensors `weights` has loaded."""

    def __init__(self, method: Method, job: Job, device: torch.device, speedups: bool) -> None:
        self.method, self.job, self.device = method, job, device
        self.model = build_model(method, job)
        self._roles = assign_roles(method, self.model, job)
        if job.settings.epsilon:
            check_dp_support(self.model, self._roles)
        if job.settings.scope == "alone":  # there is no server to do it
            initialize(method, self.model, job)
        initial = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        implied = implied_values(self.model)
        self._speedups = Speedups(method, job, device, enabled=speedups)
        self._speedups.prepare(self.model)
        specs = roles_in_scope(self._roles, job.settings.scope)
        self.weights = ClientWeights(self.model, specs, initial, implied)
        self.phases = {phase.name: phase for phase in build_phases(method, self.model, job)}
        if not is_built_in(type(method)):
            self.weights.guard_against_changes()
        self.repeatable = True
        self._chooses_kernels = device.type == "cuda"  # a CPU's kernels are all deterministic
        self._is_in_eval_mode = False
        self._logged = LoggedValues()

    @cached_property
    def preprocessor(self) -> Preprocessor:
        return Preprocessor(preprocessing(self.job.settings, self.job.image_size), self.device)

    @cached_property
    def _backbone(self) -> list[Tensor]:
        return [self.weights.tensors[name] for name in backbone_names(self.model)]

    def loader(self, data: ClientData, split: str) -> BatchLoader:
        return loader_for(data[split], split, self.job, self.preprocessor)

    def train(
        self,
        client: str,
        round_info: RoundInfo,
        data: ClientData,
        secret: bytes = b"",
        work: float = 1,
    ) -> TrainingResult:
        """Do one client's round. Under `epsilon`, noise is added only if `secret` seeds it."""
        phase = self.phases[round_info.phase]

        def attempt() -> TrainingResult:
            context = replace(self._training_context(client, round_info, data, secret), work=work)
            trainer = Trainer(context)
            self.weights.mark_changed(frozen_too=False)
            if phase.collect:
                phase.collect(self.model, context)
            else:
                phase.train(self.model, trainer)
            non_finite = context.dp_sgd.non_finite if context.dp_sgd else 0
            return TrainingResult(trainer, non_finite, context.logged.means())

        return self._repeatably(attempt)

    def personalize(self, client: str, round_info: RoundInfo, data: ClientData) -> None:
        """Turn the loaded model into the one that is evaluated."""
        personalize = self.phases[round_info.phase].personalize
        party = POOL if self.job.settings.scope == "pooled" else client

        def attempt() -> None:
            assert personalize
            context = TrainingContext(
                client=party,
                round=round_info.round,
                rng=self._enter_train_mode(client, round_info, "evaluate", party),
                loader=self.loader(data, "train").for_training(),
                locked=self._backbone if self.job.settings.backbone_lr == 0 else (),
                backbone=self._backbone,
                logged=self._logged,
                may_cache_features=self._speedups.may_cache_features,
                cuda_graphs=self._speedups.cuda_graphs,
            )
            self.weights.mark_changed(frozen_too=True)
            personalize(self.model, Trainer(context))

        if personalize and party != SERVER:
            self._repeatably(attempt)
        elif self._is_in_eval_mode:  # visiting every layer takes as long as scoring a small client
            self._select_client(client, round_info, "evaluate", client)
            return
        else:
            self._enter_train_mode(client, round_info, "evaluate", client)
        self.model.eval()
        # Layers such as TinyViT's keep what they derive from weights until `train` is called.
        is_plain = all(type(module).train is nn.Module.train for module in self.model.modules())
        self._is_in_eval_mode = is_plain and not self.weights.is_guarded

    def predict(self, client: str, round_info: RoundInfo, data: ClientData) -> Logits:
        """Compute the kept outputs of the validation and the test images, where there are any."""
        self.personalize(client, round_info, data)
        phase = self.phases[round_info.phase]
        return {
            split: self._logits(self.loader(data, split), self._feature_cache(client, phase))
            for split in ("val", "test")
            if len(data.get(split, ()))
        }

    def evaluate(
        self, client: str, round_info: RoundInfo, data: ClientData
    ) -> tuple[Evaluation, Logits]:
        phase = self.phases[round_info.phase]
        warning = self.method.model_warning(self.model)
        self._logged = LoggedValues()
        self._let_method_evaluate(client, round_info, data)
        logits = self.predict(client, round_info, data)
        observed = {}
        if phase.observe and round_info.final and "test" in logits:
            with torch.no_grad():
                observed = phase.observe(client, self.loader(data, "test"))
        scores = dict(score(self.job, round_info, data, logits))
        fields = scores | {"observed": observed, "warning": warning, "logged": self._logged.means()}
        return Evaluation.model_validate(fields), logits

    def _let_method_evaluate(self, client: str, round_info: RoundInfo, data: ClientData) -> None:
        if type(self.method).evaluate is Method.evaluate or client == SERVER:
            return
        if not len(data.get("test", ())):
            return
        self._enter_train_mode(client, round_info, "evaluate", client)
        self.weights.mark_changed(frozen_too=True)
        evaluator = Evaluator(client, round_info.round, self.loader(data, "test"), self._logged)
        self.method.evaluate(self.model.eval(), evaluator)
        self.weights.reload()

    def _training_context(
        self, client: str, round_info: RoundInfo, data: ClientData, secret: bytes
    ) -> TrainingContext:
        settings, phase = self.job.settings, self.phases[round_info.phase]
        rng = self._enter_train_mode(client, round_info, "train", client)
        dp_sgd = None
        if secret and settings.epsilon:
            dp_sgd = dp_sgd_for(self, client, phase, data["train"], secret)
            rng = dp_sgd.stream.generator()
        earlier = takewhile(lambda other: other is not phase, self.phases.values())
        round_in_phase = round_info.round - sum(other.rounds for other in earlier)
        is_scheduled = settings.schedule != "constant" and not phase.scheduled
        return TrainingContext(
            client=client,
            round=round_info.round,
            round_in_phase=round_in_phase,
            loader=self.loader(data, "train").for_training(),
            validation=self.loader(data, "val") if len(data.get("val", ())) else None,
            rng=rng,
            locked=self._locked_tensors(client, phase),
            backbone=self._backbone,
            schedule=Cosine(round_in_phase, phase.rounds) if is_scheduled else None,
            dp_sgd=dp_sgd,
            feature_cache=self._feature_cache(client, phase),
            may_cache_features=self._speedups.may_cache_features,
            cuda_graphs=self._speedups.cuda_graphs,
        )

    def _locked_tensors(self, client: str, phase: InternalPhase) -> list[Tensor]:
        """List the frozen tensors, and the shared ones that the client does not send."""
        sent = phase.sends(client) if phase.sends else self._roles
        return [
            self.weights.tensors[name]
            for name, spec in self._roles.items()
            if spec.role == "frozen" or (spec.role == "shared" and name not in sent)
        ]

    def _feature_cache(self, client: str, phase: InternalPhase) -> FeatureCache | None:
        return self._speedups.feature_cache(self.model, self._roles, client, phase)

    @torch.no_grad()
    def _logits(self, loader: BatchLoader, feature_cache: FeatureCache | None) -> np.ndarray:
        return loader.kept_outputs(self.model, feature_cache)

    def _select_client(self, client: str, round_info: RoundInfo, purpose: str, party: str) -> None:
        """Seed the random layers for `party`, and route the model to the client's own parts."""
        seed = derive_seed(self.job.settings.seed, purpose, round_info.round, party, "layers")
        seed_device(self.device, seed)
        route = self.phases[round_info.phase].route
        if route:
            route(client)

    def _enter_train_mode(
        self, client: str, round_info: RoundInfo, purpose: str, party: str
    ) -> np.random.Generator:
        """Make the model ready to be trained, and return the generator that draws its batches."""
        self._select_client(client, round_info, purpose, party)
        self.model.train()
        self._is_in_eval_mode = False
        for norm in untrained_norms(self.model):
            norm.eval()
        return derive_rng(self.job.settings.seed, purpose, round_info.round, party)

    def _repeatably(self, attempt: Callable[[], T]) -> T:
        """Run with deterministic kernels, or start again without them if the model needs others."""
        if self._chooses_kernels and self.repeatable:
            try:
                with repeatable_kernels():
                    return attempt()
            except RuntimeError as error:
                if not is_unrepeatable(error):
                    raise
                log.warning("%s.", str(error).partition(", but")[0])
            self.repeatable = False
            self.weights.reload()
        return attempt()
