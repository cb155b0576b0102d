"""Building a method's model, and giving each of its tensors a role."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from fl_sim.io.tensors import Tensors
from fl_sim.models import own_network
from fl_sim.models.factory import create_network
from fl_sim.models.layers import tensors_of
from fl_sim.models.weights import load_weights
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import Role, TensorSpec
from fl_sim.training import closed_form
from fl_sim.training.dp_sgd import token_names
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.phases import ByClient, InternalPhase, Outline
from fl_sim.utils.code_hashes import loaded_code_digest
from fl_sim.utils.errors import InputError, listing, suggestion
from fl_sim.utils.seeds import derive_seed

LOADING_WARNINGS = "loading_warnings"
"""The attribute in which a pretrained network keeps them, for the planner."""


def build_model(method: Method, job: Job, pretrained: bool = True) -> nn.Module:
    """The model at its initial values, which are the same in every process."""
    settings = job.settings
    own_network.look_in(job.model_root)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(settings.seed, "weights"))
        network = create_network(
            settings.model, settings.model_args, len(job.classes), job.image_size
        )
        if pretrained and settings.weights:
            antialias = settings.model_args.get("antialias_positions", True)
            warnings = load_weights(network, settings.weights, settings.model, antialias)
            setattr(network, LOADING_WARNINGS, tuple(warnings))
        try:
            model = method.build_for_run(network, Outline.of(job), pretrained)
            if settings.starts_in_closed_form and isinstance(model, nn.Module):
                closed_form.attach(model, job)
        except InputError as error:
            raise InputError(f"{settings.method} on {settings.model}: {error}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{settings.method}: build() must return the model.")
    return model


def implied_values(model: nn.Module) -> Callable[[Tensors], Tensors]:
    """Make the function by which a private or frozen classifier starts from a solved head."""
    return partial(closed_form.solved_classifiers, closed_form.head_names(model))


def label_tensors(method: Method, model: nn.Module, job: Job) -> dict[str, TensorSpec]:
    """As the method has them, whatever the scope."""
    tensors, name, solving = tensors_of(model), job.settings.method, closed_form.own_names(model)
    try:
        private, frozen = set(method.private(model)) - solving, set(method.frozen(model)) - solving
        statistics = set(method.statistic_names(model)) | solving
    except InputError as error:
        raise InputError(f"{name} on {job.settings.model}: {error}") from error
    if unknown := sorted((private | frozen | statistics) - set(tensors)):
        raise InputError(f"{name} selects tensors that the model lacks: {listing(unknown)}.")
    if both := sorted(private & frozen):
        raise InputError(f"{name} calls these both private and frozen: {listing(both)}.")
    if whole := sorted(key for key in statistics - private if tensors[key].dtype != torch.float32):
        raise InputError(f"{name} shares statistics that are not float32: {listing(whole)}.")
    if job.settings.epsilon:
        private, frozen = private - token_names(model), frozen | token_names(model)
    secret = {id(tensors[key]) for key in private}
    if tied := [key for key in tensors if id(tensors[key]) in secret and key not in private]:
        raise InputError(
            f"{name} leaves these shared, though they are tied to private ones: {listing(tied)}."
        )

    def role(key: str) -> Role:
        is_integer = not tensors[key].is_floating_point()
        if key in private and not (is_integer and job.settings.scope == "pooled"):
            return "private"
        return "frozen" if key in frozen or is_integer else "shared"

    odd = [key for key in tensors if role(key) == "shared" and tensors[key].dtype != torch.float32]
    if odd:
        raise InputError(f"{name} shares tensors that are not float32: {listing(odd)}.")

    def kind(key: str) -> Literal["parameter", "buffer", "statistic"]:
        if key in statistics:
            return "statistic"
        return "parameter" if isinstance(tensors[key], nn.Parameter) else "buffer"

    return {
        key: TensorSpec(shape=tuple(tensor.shape), role=role(key), kind=kind(key))
        for key, tensor in tensors.items()
    }


def phases_of(method: Method, model: nn.Module, job: Job) -> list[InternalPhase]:
    phases, name = list(method.plan_phases(model, Outline.of(job)) or ()), job.settings.method
    if (not phases and name != "closed-form") or len({phase.name for phase in phases}) < len(
        phases
    ):
        raise InputError(f"{name}: plan_phases() must return phases with distinct names.")
    for phase in phases:
        if not isinstance(phase.rounds, int) or phase.rounds < 1:
            raise InputError(f"{name}: the phase '{phase.name}' has {phase.rounds} rounds.")
        if not all(one is None or callable(one) for one in (phase.sends, phase.receives)):
            raise InputError(f"{name}: `sends` and `receives` are functions of a client's name.")
    personalizes = type(method).personalize is not Method.personalize
    own = {"personalize": method.personalize} if personalizes else {}
    fields: list[dict[str, Any]] = [
        vars(phase) | own | {"train": phase.train or method.train} for phase in phases
    ]
    wired = [InternalPhase(**one) for one in fields]
    wired = [
        replace(one, sends=_as_sets(one.sends), receives=_as_sets(one.receives)) for one in wired
    ]
    if not closed_form.own_names(model):
        return wired
    heads = {one for pair in closed_form.head_names(model) for one in pair}
    heads_shared = not heads & {*method.private(model), *method.frozen(model)}
    key = partial(code_key, method, job) if "features" in speedups_of(method) else None
    return closed_form.with_solving(wired, model, job, key, heads_shared)


def _as_sets(select: ByClient | None) -> ByClient | None:
    return select and (lambda client: set(select(client)))


def in_scope(specs: dict[str, TensorSpec], scope: str) -> dict[str, TensorSpec]:
    """A client alone shares nothing, and one pooled party has nobody to keep anything from."""
    roles = {"alone": {"shared": "private"}, "pooled": {"private": "shared"}}.get(scope, {})
    return {
        name: spec.model_copy(update={"role": roles.get(spec.role, spec.role)})
        for name, spec in specs.items()
    }


def initialize(method: Method, model: nn.Module, job: Job) -> None:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(job.settings.seed, "shared start"))
        method.initialize_shared(model)


def code_key(method: Method, job: Job) -> str:
    """What a user's method adds to the name under which its network's features are cached."""
    if is_built_in(type(method)):
        return ""
    return f"{method} {loaded_code_digest(type(method), job.settings.method)}"


def speedups_of(method: Method) -> set[str]:
    """A user's subclass may change `forward`, so it does not inherit a built-in method's."""
    asked = method.allowed_speedups
    names = {asked} if isinstance(asked, str) else set(asked)
    for name in names.difference(SPEEDUPS):
        raise InputError(f"unknown speed-up '{name}'. {suggestion(name, SPEEDUPS)}")
    owner = next(kind for kind in type(method).__mro__ if "allowed_speedups" in vars(kind))
    return names if is_built_in(owner) == is_built_in(type(method)) else set()


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("fl_sim.")
