"""One model, kept warm, on which a process trains and evaluates one client after another."""

import logging
from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from fl_sim.basics.errors import InputError, listing
from fl_sim.basics.seeds import derive_rng, derive_seed
from fl_sim.basics.tensor_files import Tensors
from fl_sim.data.batches import Preprocessor
from fl_sim.data.selections import ClientData, Selection
from fl_sim.methods.base import Method, Phase
from fl_sim.methods.feed import Feed, Reuse
from fl_sim.methods.registry import METHODS, create_method
from fl_sim.methods.replay import Replayer
from fl_sim.methods.scoring import score
from fl_sim.methods.trainer import Trainer, untrained_norms
from fl_sim.models.class_token import use_class_token
from fl_sim.models.devices import is_unrepeatable, repeatable_kernels, seed_device
from fl_sim.models.factory import create_network, preprocessing
from fl_sim.models.layers import tensors_of
from fl_sim.models.lean_layers import use_lean_layers
from fl_sim.models.onednn import use_onednn
from fl_sim.models.snapshots import Snapshot
from fl_sim.models.weights import load_weights
from fl_sim.plan import SERVER, Evaluation, Job, Role, TensorSpec, Turn

log = logging.getLogger("fl_sim")

T = TypeVar("T")


def build_model(method: Method, job: Job, pretrained: bool = True) -> nn.Module:
    """The model at its initial values, which are the same in every process."""
    settings = job.settings
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(settings.seed, "weights"))
        network = create_network(
            settings.model, settings.model_args, len(job.classes), job.image_size
        )
        if pretrained and settings.weights:
            load_weights(network, settings.weights, settings.model)
        try:
            model = method._assemble(network, job, pretrained)
        except InputError as error:
            raise InputError(f"{settings.method} on {settings.model}: {error}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{settings.method}: build() must return the model.")
    return model


def label_tensors(method: Method, model: nn.Module, job: Job) -> dict[str, TensorSpec]:
    tensors, name = tensors_of(model), job.settings.method
    try:
        private, frozen = set(method.private(model)), set(method.frozen(model))
    except InputError as error:
        raise InputError(f"{name} on {job.settings.model}: {error}") from error
    if unknown := sorted((private | frozen) - set(tensors)):
        raise InputError(f"{name} selects tensors that the model lacks: {listing(unknown)}.")
    if both := sorted(private & frozen):
        raise InputError(f"{name} calls these both private and frozen: {listing(both)}.")
    secret = {id(tensors[key]) for key in private}
    if tied := [key for key in tensors if id(tensors[key]) in secret and key not in private]:
        raise InputError(
            f"{name} leaves these shared, though they are tied to private ones: {listing(tied)}."
        )

    def role(key: str) -> Role:
        if key in private:
            return "private"
        return "frozen" if key in frozen or not tensors[key].is_floating_point() else "shared"

    return {
        key: TensorSpec(shape=tuple(tensor.shape), role=role(key))
        for key, tensor in tensors.items()
    }


class Workbench:
    def __init__(self, job: Job, device: torch.device, shortcuts: bool = True) -> None:
        self.job = job
        self.device = device
        self.method = create_method(job.settings, job.method_root)
        self.model = build_model(self.method, job)
        self.specs = label_tensors(self.method, self.model, job)
        self._initial = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        # A user's method may read other tokens, or need second derivatives.
        if trusted := shortcuts and job.settings.method in METHODS:
            use_lean_layers(self.model)
            use_class_token(self.model)
            use_onednn(self.model)
        self.model.to(device)
        self._tensors = tensors_of(self.model)
        for name in self.names("frozen"):
            self._tensors[name].requires_grad_(False)
        if shortcuts and job.settings.compile:
            self.model.compile()
        replays = trusted and device.type == "cuda" and not job.settings.compile
        self._replayer = Replayer() if replays else None
        self.repeatable = True
        self._chooses_kernels = device.type == "cuda"  # all of a CPU's are repeatable
        self._loaded: tuple[Tensors, Tensors] = {}, {}
        self.phases = {phase.name: phase for phase in self.method._phases(self.model, job)}
        self._shared_in_place: Tensors | None = None
        self._frozen_in_place = True
        self._ready_to_score = False
        self._trusted = trusted
        # A user's method may change anything, and none of it may reach the next client.
        self._snapshot = None if job.settings.method in METHODS else Snapshot(self.model)

    @cached_property
    def preprocessor(self) -> Preprocessor:
        return Preprocessor(preprocessing(self.job.settings, self.job.image_size), self.device)

    def names(self, role: Role) -> list[str]:
        return [name for name, spec in self.specs.items() if spec.role == role]

    def sent_by(self, client: str, phase: Phase) -> list[str]:
        narrowed = phase.sends(client) if phase.sends else self.specs
        return [name for name in self.names("shared") if name in narrowed]

    def received_by(self, client: str, phase: Phase) -> list[str]:
        narrowed = phase.receives(client) if phase.receives else self.specs
        return [name for name in self.names("shared") if name in narrowed]

    def load(self, shared: Tensors, private: Tensors) -> None:
        """Put a client's model in place. What is not given returns to its initial value."""
        if self._snapshot:
            self._snapshot.restore()
            self._shared_in_place, self._frozen_in_place, self._ready_to_score = None, False, False
        if shared is not self._shared_in_place:
            self._fill(self.names("shared"), shared)
        if not self._frozen_in_place:
            self._fill(self.names("frozen"), {})
        self._fill(self.names("private"), private)
        self._shared_in_place, self._frozen_in_place = shared, True
        self._loaded = shared, private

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

    def feed(self, selection: Selection) -> Feed:
        return Feed(selection, self.job, self.preprocessor)

    def train(self, client: str, turn: Turn, data: ClientData) -> Trainer:
        phase = self.phases[turn.phase]
        locked = [self._tensors[name] for name in self.names("frozen")]

        def attempt() -> Trainer:
            rng, feed = self._begin(client, turn, "train"), self.feed(data["train"])
            reuse = self._reuse(client, phase)
            trainer = Trainer(
                feed, client, turn.round, rng, locked, reuse, self._replayer, self._trusted
            )
            self._shared_in_place = None
            phase.train(self.model, trainer)
            return trainer

        return self._repeatably(attempt)

    def personalize(self, client: str, turn: Turn, data: ClientData) -> None:
        """Make the model in place the one that is evaluated."""
        phase = self.phases[turn.phase]

        def attempt(change: Callable[[nn.Module, Trainer], None]) -> None:
            rng, feed = self._begin(client, turn, "evaluate"), self.feed(data["train"])
            self._shared_in_place, self._frozen_in_place = None, False
            change(
                self.model,
                Trainer(feed, client, turn.round, rng, (), None, self._replayer, self._trusted),
            )

        if phase.personalize and client != SERVER:
            self._repeatably(partial(attempt, phase.personalize))
        elif self._ready_to_score:  # visiting every layer takes as long as scoring a small client
            self._turn_to(client, turn, "evaluate")
            return
        else:
            self._begin(client, turn, "evaluate")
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
            self.load(*self._loaded)
        return attempt()

    def evaluate(
        self, client: str, turn: Turn, data: ClientData
    ) -> tuple[Evaluation, np.ndarray | None]:
        """The scores, and the logits of the test images."""
        phase = self.phases[turn.phase]
        warning = self.method._doubt(self.model)
        self.personalize(client, turn, data)
        feeds = {
            split: self.feed(data[split]) for split in ("val", "test") if len(data.get(split, ()))
        }
        with torch.no_grad():
            logits = {
                split: self._logits(feed, self._reuse(client, phase))
                for split, feed in feeds.items()
            }
            observes = turn.final and "test" in feeds
            observed = phase.observe(client, feeds["test"]) if phase.observe and observes else {}
        scores = {split: score(logits[split], feed.labels) for split, feed in feeds.items()}
        return Evaluation(**scores, observed=observed, warning=warning), logits.get("test")

    def _logits(self, feed: Feed, reuse: Reuse | None) -> np.ndarray:
        predict = feed.predictor(self.model, reuse)
        with feed.autocast():
            return (
                torch.cat([predict(positions) for positions in feed.passes()]).float().cpu().numpy()
            )

    def _turn_to(self, client: str, turn: Turn, purpose: str) -> None:
        seed = self.job.settings.seed
        seed_device(self.device, derive_seed(seed, purpose, turn.round, client, "layers"))
        if route := self.phases[turn.phase].route:
            route(client)

    def _begin(self, client: str, turn: Turn, purpose: str) -> np.random.Generator:
        """Make the model ready to be trained."""
        self._turn_to(client, turn, purpose)
        self.model.train()
        self._ready_to_score = False
        for norm in untrained_norms(self.model):
            norm.eval()
        return derive_rng(self.job.settings.seed, purpose, turn.round, client)

    @staticmethod
    def _reuse(client: str, phase: Phase) -> Reuse | None:
        return phase.reuse(client) if phase.reuse else None
