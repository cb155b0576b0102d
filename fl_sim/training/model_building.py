"""Building a method's model, and giving each of its tensors a role."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fl_sim.io.tensors import Tensors, load_tensors
from fl_sim.models import own_network
from fl_sim.models.factory import create_network
from fl_sim.models.layers import BACKBONE_NAMES, backbone_names, body_names, overwrite, tensors_of
from fl_sim.models.weights import load_weights
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import Role, TensorSpec
from fl_sim.tasks.registry import task_for
from fl_sim.training import closed_form
from fl_sim.training.dp_sgd import token_names
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.phases import ByClient, InternalPhase, Outline, Phase
from fl_sim.utils.code_hashes import loaded_code_digest
from fl_sim.utils.errors import InputError, listing, suggestion
from fl_sim.utils.seeds import derive_seed

LOADING_WARNINGS = "loading_warnings"
"""The attribute in which a network keeps the warnings from loading its weights."""


def build_model(method: Method, job: Job, pretrained: bool = True) -> nn.Module:
    """Build the model at its initial values, which are the same in every process."""
    settings = job.settings
    own_network.add_import_root(job.model_root)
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
            network = task_for(settings).with_head(network, job)
            if settings.backbone_lr is not None:
                setattr(network, BACKBONE_NAMES, frozenset(body_names(network)))
            model = method.build_for_run(network, Outline.of(job), pretrained)
            if settings.starts_in_closed_form and isinstance(model, nn.Module):
                closed_form.attach(model, job)
        except InputError as error:
            raise InputError(f"{settings.method} on {settings.model}: {error}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{settings.method}: build() must return the model.")
    if pretrained and job.frozen_file:
        frozen = load_tensors(Path(job.frozen_file))[0]
        overwrite(model, {name: torch.from_numpy(values) for name, values in frozen.items()})
    return model


def implied_values(model: nn.Module) -> Callable[[Tensors], Tensors]:
    """Make the function by which a private or frozen classifier starts from a solved head."""
    return partial(closed_form.solved_classifiers, closed_form.head_names(model))


def assign_roles(method: Method, model: nn.Module, job: Job) -> dict[str, TensorSpec]:
    """Give each tensor the role that the method chooses. `roles_in_scope` applies `scope`."""
    tensors = tensors_of(model)
    private, frozen, statistics = _selected_names(method, model, job)
    if job.settings.epsilon:
        private -= token_names(model)
        frozen |= token_names(model)
    if job.settings.backbone_lr == 0:
        private -= backbone_names(model)
        frozen |= backbone_names(model)

    def role(name: str) -> Role:
        is_integer = not tensors[name].is_floating_point()
        if name in private and not (is_integer and job.settings.scope == "pooled"):
            return "private"
        return "frozen" if name in frozen or is_integer else "shared"

    def kind(name: str) -> Literal["parameter", "buffer", "statistic"]:
        if name in statistics:
            return "statistic"
        return "parameter" if isinstance(tensors[name], nn.Parameter) else "buffer"

    private_ids = {id(tensors[name]) for name in private}
    tied = [name for name in tensors if id(tensors[name]) in private_ids and name not in private]
    _refuse_tensors(job, "leaves these shared, though they are tied to private ones", tied)
    shared = [name for name in tensors if role(name) == "shared"]
    _refuse_tensors(job, "shares tensors that are not float32", _not_float32(tensors, shared))
    return {
        name: TensorSpec(shape=tuple(tensor.shape), role=role(name), kind=kind(name))
        for name, tensor in tensors.items()
    }


def _selected_names(
    method: Method, model: nn.Module, job: Job
) -> tuple[set[str], set[str], set[str]]:
    """Ask the method for its private tensors, frozen tensors and statistics, and check them."""
    tensors = tensors_of(model)
    solver_buffers = closed_form.closed_form_names(model)
    try:
        private = set(method.private(model)) - solver_buffers
        frozen = set(method.frozen(model)) - solver_buffers
        statistics = set(method.statistic_names(model)) | solver_buffers
    except InputError as error:
        raise InputError(f"{job.settings.method} on {job.settings.model}: {error}") from error
    unknown = (private | frozen | statistics) - set(tensors)
    _refuse_tensors(job, "selects tensors that the model lacks", sorted(unknown))
    _refuse_tensors(job, "calls these both private and frozen", sorted(private & frozen))
    wrong_type = _not_float32(tensors, sorted(statistics - private))
    _refuse_tensors(job, "shares statistics that are not float32", wrong_type)
    return private, frozen, statistics


def _not_float32(tensors: dict[str, Tensor], names: list[str]) -> list[str]:
    return [name for name in names if tensors[name].dtype != torch.float32]


def _refuse_tensors(job: Job, problem: str, names: list[str]) -> None:
    if names:
        raise InputError(f"{job.settings.method} {problem}: {listing(names)}.")


def build_phases(method: Method, model: nn.Module, job: Job) -> list[InternalPhase]:
    """Make the run's phases: those that solve for a closed-form head, and then the method's."""
    planned = list(method.plan_phases(model, Outline.of(job)) or ())
    _check_phases(planned, job.settings.method)
    phases = [_with_hooks(phase, method) for phase in planned]
    if not closed_form.closed_form_names(model):
        return phases
    heads = {name for pair in closed_form.head_names(model) for name in pair}
    heads_shared = heads.isdisjoint({*method.private(model), *method.frozen(model)})
    cache_key = partial(code_key, method, job) if "features" in permitted_speedups(method) else None
    return closed_form.prepend_solving_phases(phases, model, job, cache_key, heads_shared)


def _check_phases(phases: list[Phase], method: str) -> None:
    is_missing = not phases and method != "closed-form"
    if is_missing or len({phase.name for phase in phases}) < len(phases):
        raise InputError(f"{method}: plan_phases() must return phases with distinct names.")
    for phase in phases:
        if not isinstance(phase.rounds, int) or phase.rounds < 1:
            raise InputError(f"{method}: the phase '{phase.name}' has {phase.rounds} rounds.")
        if not all(select is None or callable(select) for select in (phase.sends, phase.receives)):
            raise InputError(f"{method}: `sends` and `receives` are functions of a client's name.")


def _with_hooks(phase: Phase, method: Method) -> InternalPhase:
    """Complete a phase with the method's `train` and `personalize`."""
    fields: dict[str, Any] = vars(phase) | {
        "train": phase.train or method.train,
        "sends": _as_sets(phase.sends),
        "receives": _as_sets(phase.receives),
    }
    if type(method).personalize is not Method.personalize:
        fields["personalize"] = method.personalize
    return InternalPhase(**fields)


def _as_sets(select: ByClient | None) -> ByClient | None:
    if select is None:
        return None
    return lambda client: set(select(client))


def roles_in_scope(specs: dict[str, TensorSpec], scope: str) -> dict[str, TensorSpec]:
    """Adapt the roles to `scope`: a client alone shares nothing, and a pool has no secrets."""
    changes = {"alone": {"shared": "private"}, "pooled": {"private": "shared"}}.get(scope, {})
    return {
        name: spec.model_copy(update={"role": changes.get(spec.role, spec.role)})
        for name, spec in specs.items()
    }


def initialize(method: Method, model: nn.Module, job: Job) -> None:
    """Call the method's `initialize_shared`, with a seed of its own."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(job.settings.seed, "shared start"))
        method.initialize_shared(model)


def code_key(method: Method, job: Job) -> str:
    """Return what a user's method adds to the key of its cached features."""
    if is_built_in(type(method)):
        return ""
    return f"{method} {loaded_code_digest(type(method), job.settings.method)}"


def permitted_speedups(method: Method) -> set[str]:
    """Name the speed-ups that a method allows.

    A user's subclass does not inherit those of a built-in method, since it may change `forward`.
    """
    asked = method.allowed_speedups
    names = {asked} if isinstance(asked, str) else set(asked)
    for name in names.difference(SPEEDUPS):
        raise InputError(f"unknown speed-up '{name}'. {suggestion(name, SPEEDUPS)}")
    owner = next(kind for kind in type(method).__mro__ if "allowed_speedups" in vars(kind))
    return names if is_built_in(owner) == is_built_in(type(method)) else set()


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("fl_sim.")
