"""One model, kept warm, on which a process trains and evaluates one client after another."""

import logging
import math
from collections.abc import Callable, Collection
from functools import cached_property, partial
from itertools import takewhile
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from fl_sim.aggregation.closed_form import as_classifiers
from fl_sim.data.preprocessing import Preprocessor
from fl_sim.data.selections import ClientData
from fl_sim.io.tensors import Tensors
from fl_sim.models.devices import is_unrepeatable, repeatable_kernels, seed_device
from fl_sim.models.factory import preprocessing
from fl_sim.models.layers import tensors_of
from fl_sim.models.snapshots import Snapshot
from fl_sim.models.speedups.class_token import use_class_token
from fl_sim.models.speedups.lean_layers import use_lean_layers
from fl_sim.models.speedups.onednn import use_onednn
from fl_sim.models.speedups.replay import Replayer
from fl_sim.privacy.gaussian import head_noise
from fl_sim.privacy.secure_random import Stream
from fl_sim.protocol.plan import POOL, SERVER, Evaluation, Job, Role, RoundInfo
from fl_sim.protocol.privacy import Mechanism
from fl_sim.protocol.sums import pack_counts
from fl_sim.training import closed_form
from fl_sim.training.data_loader import BatchLoader, FeatureCache
from fl_sim.training.dp_sgd import DpSgd, require_hookable
from fl_sim.training.feature_cache import fixed_features
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.model_building import (
    build_model,
    in_scope,
    initialize,
    is_built_in,
    label_tensors,
    phases_of,
    speedups_of,
)
from fl_sim.training.phases import InternalPhase
from fl_sim.training.schedules import Cosine
from fl_sim.training.step import untrained_norms
from fl_sim.training.trainer import Trainer
from fl_sim.utils.seeds import derive_rng, derive_seed

log = logging.getLogger("fl_sim")

T = TypeVar("T")
_OVER_ALL_IMAGES = ("balanced-accuracy", "auc")


class ModelRunner:
    def __init__(self, method: Method, job: Job, device: torch.device, speedups: bool) -> None:
        self.method, self.job, self.device = method, job, device
        self.model = build_model(method, job)
        self._roles = label_tensors(method, self.model, job)
        if job.settings.epsilon:
            require_hookable(self.model, self._roles)
        self.specs = in_scope(self._roles, job.settings.scope)
        if job.settings.scope == "alone":  # there is no server to do it
            initialize(method, self.model, job)
        self.heads = closed_form.head_names(self.model)
        self._initial = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        self._speedups = speedups_of(method) & set(SPEEDUPS if speedups else ())
        if "layers" in self._speedups:
            use_lean_layers(self.model)
            use_class_token(self.model)
            use_onednn(self.model)
        self.model.to(device)
        self._tensors = tensors_of(self.model)
        for name in self.names("frozen"):
            self._tensors[name].requires_grad_(False)
        if speedups and job.settings.compile:
            self.model.compile()
        replays = "replay" in self._speedups and device.type == "cuda" and not job.settings.compile
        self._replayer = Replayer() if replays else None
        self.phases = {phase.name: phase for phase in phases_of(method, self.model, job)}
        # A user's method may change anything, and none of it may reach the next client.
        self._snapshot = None if is_built_in(type(method)) else Snapshot(self.model)

        self.repeatable = True
        self._chooses_kernels = device.type == "cuda"  # all of a CPU's are repeatable
        self._loaded: tuple[Tensors, Tensors] = {}, {}
        self._shared_in_place: Tensors | None = None
        self._frozen_in_place = True
        self._ready_to_score = False
        self._features: dict[str, FeatureCache | None] = {}

    @cached_property
    def preprocessor(self) -> Preprocessor:
        return Preprocessor(preprocessing(self.job.settings, self.job.image_size), self.device)

    def names(self, role: Role) -> list[str]:
        return [name for name, spec in self.specs.items() if spec.role == role]

    def weight_names(self, role: Role) -> list[str]:
        return [name for name in self.names(role) if self.specs[name].kind != "statistic"]

    def sent_by(self, client: str, phase: InternalPhase) -> list[str]:
        narrowed = phase.sends(client) if phase.sends else self.specs
        return [name for name in self.names("shared") if name in narrowed]

    def received_by(self, client: str, phase: InternalPhase) -> list[str]:
        narrowed = phase.receives(client) if phase.receives else self.specs
        return [name for name in self.names("shared") if name in narrowed]

    def load(self, shared: Tensors, private: Tensors) -> None:
        """Put a client's model in place. What is not given returns to its initial value."""
        if self._snapshot:
            self._snapshot.restore()
            self._ready_to_score = False
            # Evaluating leaves parameters alone, but a `forward` may write to any buffer.
            self._fill([n for n, spec in self.specs.items() if spec.kind != "parameter"], shared)
        if shared is not self._shared_in_place:
            self._fill(self.names("shared"), shared)
        if not self._frozen_in_place:
            self._fill(self.names("frozen"), {})
        self._fill(self.names("private"), private)
        if (head := shared.get(closed_form.HEAD, private.get(closed_form.HEAD))) is not None:
            solved = as_classifiers(head, self.heads)
            self._fill(
                [name for name in solved if name not in shared and name not in private], solved
            )
        self._shared_in_place, self._frozen_in_place = shared, True
        self._loaded = shared, private

    def reload(self) -> None:
        """Undo any training since the last `load`."""
        self.load(*self._loaded)

    def release_tensors(self) -> None:
        """Of the tensors that were loaded. They map files, which NFS cannot remove meanwhile."""
        self._loaded, self._shared_in_place = ({}, {}), None

    @torch.no_grad()
    def _fill(self, names: Collection[str], given: Tensors) -> None:
        for name in names:
            self._tensors[name].copy_(
                torch.from_numpy(given[name]) if name in given else self._initial[name]
            )
            self._tensors[name].grad = None

    def read(self, names: Collection[str]) -> dict[str, np.ndarray]:
        """On a CPU these are views of the model: use them before the next `load`."""
        tensors = tensors_of(self.model) if self._snapshot else self._tensors  # it may rebind them
        return {name: tensors[name].detach().cpu().numpy() for name in names}

    def loader(self, data: ClientData, split: str) -> BatchLoader:
        return BatchLoader(data[split], split, self.job, self.preprocessor)

    def cost(self, phase: InternalPhase, units: int, noise: float) -> Mechanism:
        """Of one round under `epsilon`."""
        settings = self.job.settings
        if phase.solves:
            return Mechanism(noise=head_noise(self.job), rate=1, steps=1)
        steps = math.ceil(units / settings.batch_size)
        return Mechanism(noise=noise, rate=1 / steps, steps=steps * self.method._passes(settings))

    def dp_sgd(self, client: str, round_info: RoundInfo, data: ClientData, secret: bytes) -> DpSgd:
        settings, images = self.job.settings, data["train"]
        patients, units = np.unique(images.patients(), return_inverse=True)
        stated = images.stated.training_units if images.stated else len(patients)
        return DpSgd(
            stream=Stream(secret),
            units=units,
            cost=self.cost(self.phases[round_info.phase], stated, self.job.noise[client]),
            clip=settings.clip,
            stated_units=stated,
            # A drawn batch is as often over its expected size as under.
            images_per_pass=1 if images.is_isolated else 2 * settings.batch_size,
        )

    def train(
        self, client: str, round_info: RoundInfo, data: ClientData, secret: bytes = b""
    ) -> Trainer:
        """Under `epsilon`, the noise comes from `secret`. Without one, there is none."""
        is_noised = bool(secret and self.job.settings.epsilon)
        phase = self.phases[round_info.phase]
        sent = phase.sends(client) if phase.sends else self._roles
        locked = [
            self._tensors[name]
            for name, spec in self._roles.items()
            if spec.role == "frozen" or (spec.role == "shared" and name not in sent)
        ]
        validation = self.loader(data, "val") if len(data.get("val", ())) else None

        def attempt() -> Trainer:
            rng, loader = self._begin(client, round_info, "train"), self.loader(data, "train")
            feature_cache = self._feature_cache(client, phase)
            dp_sgd = self.dp_sgd(client, round_info, data, secret) if is_noised else None
            trainer = Trainer(
                loader,
                client,
                round_info.round,
                dp_sgd.stream.generator() if dp_sgd else rng,
                locked,
                feature_cache,
                self._replayer,
                "features" in self._speedups,
                self._schedule(round_info),
                validation,
                self._round_in_phase(round_info),
                dp_sgd,
            )
            self._shared_in_place = None
            self._frozen_in_place &= not self._snapshot
            phase.train(self.model, trainer)
            return trainer

        return self._repeatably(attempt)

    def personalize(self, client: str, round_info: RoundInfo, data: ClientData) -> None:
        """Make the model in place the one that is evaluated."""
        phase = self.phases[round_info.phase]
        party = (
            POOL if self.job.settings.scope == "pooled" else client
        )  # whose images `data` trains on

        def attempt(change: Callable[[nn.Module, Trainer], None]) -> None:
            rng, loader = (
                self._begin(client, round_info, "evaluate", party),
                self.loader(data, "train"),
            )
            self._shared_in_place, self._frozen_in_place = None, False
            change(
                self.model,
                Trainer(
                    loader,
                    party,
                    round_info.round,
                    rng,
                    (),
                    None,
                    self._replayer,
                    "features" in self._speedups,
                ),
            )

        if phase.personalize and party != SERVER:
            self._repeatably(partial(attempt, phase.personalize))
        elif self._ready_to_score:  # visiting every layer takes as long as scoring a small client
            self._turn_to(client, round_info, "evaluate")
            return
        else:
            self._begin(client, round_info, "evaluate")
        self.model.eval()
        # Layers such as TinyViT's keep what they derive from weights until `train` is called.
        self._ready_to_score = all(
            type(module).train is nn.Module.train for module in self.model.modules()
        )

    def _repeatably(self, attempt: Callable[[], T]) -> T:
        """With kernels that give the same bits each time, unless PyTorch has none for the model."""
        if self._chooses_kernels and self.repeatable:
            try:
                with repeatable_kernels():
                    return attempt()
            except RuntimeError as error:
                if not is_unrepeatable(error):
                    raise
                log.warning("%s.", str(error).partition(", but")[0])
            self.repeatable = False
            self.reload()
        return attempt()

    def evaluate(
        self, client: str, round_info: RoundInfo, data: ClientData
    ) -> tuple[Evaluation, dict[str, np.ndarray]]:
        """Return the scores, and by split the logits."""
        phase = self.phases[round_info.phase]
        warning = self.method._doubt(self.model)
        logits = self.predict(client, round_info, data)
        observed = {}
        if phase.observe and round_info.final and "test" in logits:
            with torch.no_grad():
                observed = phase.observe(client, self.loader(data, "test"))
        fields = dict(self.score(round_info, data, logits)) | {
            "observed": observed,
            "warning": warning,
        }
        return Evaluation.model_validate(fields), logits

    def predict(
        self, client: str, round_info: RoundInfo, data: ClientData
    ) -> dict[str, np.ndarray]:
        """Compute the logits of the validation and the test images, where there are any."""
        self.personalize(client, round_info, data)
        feature_cache = partial(self._feature_cache, client, self.phases[round_info.phase])
        splits = [split for split in ("val", "test") if len(data.get(split, ()))]
        with torch.no_grad():
            return {
                split: self._logits(self.loader(data, split), feature_cache()) for split in splits
            }

    def score(
        self, round_info: RoundInfo, data: ClientData, logits: dict[str, np.ndarray]
    ) -> Evaluation:
        scores, sums = {}, {}
        for split, own in logits.items():
            loader = self.loader(data, split)
            scores[split] = loader.objective.score(own, loader.targets)
            if loader.objective.sum_shapes(len(self.job.classes)) and self._sums_travel(
                split, round_info
            ):
                tables = loader.objective.sums(own, loader.targets, data[split].independent_units())
                sums[split] = pack_counts(tables)
        return Evaluation(val=scores.get("val"), test=scores.get("test"), sums=sums)

    def _sums_travel(self, split: str, round_info: RoundInfo) -> bool:
        if split == "test":
            return round_info.final
        sets_threshold = (
            round_info.final and len(self.job.classes) == 2 and not self.job.settings.is_multi_label
        )
        return sets_threshold or self.job.settings.select_by in _OVER_ALL_IMAGES

    def _logits(self, loader: BatchLoader, feature_cache: FeatureCache | None) -> np.ndarray:
        predict = loader.predictor(self.model, feature_cache)
        with loader.autocast():
            return (
                torch.cat([predict(positions) for positions in loader.passes()])
                .float()
                .cpu()
                .numpy()
            )

    def _turn_to(self, client: str, round_info: RoundInfo, purpose: str, party: str = "") -> None:
        seed = self.job.settings.seed
        seed_device(
            self.device, derive_seed(seed, purpose, round_info.round, party or client, "layers")
        )
        if route := self.phases[round_info.phase].route:
            route(client)

    def _begin(
        self, client: str, round_info: RoundInfo, purpose: str, party: str = ""
    ) -> np.random.Generator:
        """Make the model ready to be trained."""
        self._turn_to(client, round_info, purpose, party)
        self.model.train()
        self._ready_to_score = False
        for norm in untrained_norms(self.model):
            norm.eval()
        return derive_rng(self.job.settings.seed, purpose, round_info.round, party or client)

    def _round_in_phase(self, round_info: RoundInfo) -> int:
        earlier = takewhile(lambda phase: phase.name != round_info.phase, self.phases.values())
        return round_info.round - sum(phase.rounds for phase in earlier)

    def _schedule(self, round_info: RoundInfo) -> Cosine | None:
        phase = self.phases[round_info.phase]
        if self.job.settings.schedule == "constant" or phase.scheduled:
            return None
        return Cosine(self._round_in_phase(round_info), phase.rounds)

    def _feature_cache(self, client: str, phase: InternalPhase) -> FeatureCache | None:
        if phase.feature_cache:
            return phase.feature_cache(client)
        if "features" in self._speedups and phase.name not in self._features:
            self._features[phase.name] = fixed_features(
                self.method, self.model, self.job, self._roles, phase
            )
        return self._features.get(phase.name)
