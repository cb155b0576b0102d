"""Building a method's model, and giving each of its tensors a role."""

from typing import Any, Literal

import torch
from torch import nn

from fl_sim.basics.errors import InputError, listing, suggestion
from fl_sim.basics.seeds import derive_seed
from fl_sim.models.factory import create_network
from fl_sim.models.layers import tensors_of
from fl_sim.models.weights import load_weights
from fl_sim.protocol.plan import Job, Role, TensorSpec
from fl_sim.training.method import SPEEDUPS, Method
from fl_sim.training.phases import WiredPhase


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
        statistics = set(method.statistic_names(model))
    except InputError as error:
        raise InputError(f"{name} on {job.settings.model}: {error}") from error
    if unknown := sorted((private | frozen | statistics) - set(tensors)):
        raise InputError(f"{name} selects tensors that the model lacks: {listing(unknown)}.")
    if both := sorted(private & frozen):
        raise InputError(f"{name} calls these both private and frozen: {listing(both)}.")
    if whole := sorted(key for key in statistics - private if tensors[key].dtype != torch.float32):
        raise InputError(f"{name} shares statistics that are not float32: {listing(whole)}.")
    secret = {id(tensors[key]) for key in private}
    if tied := [key for key in tensors if id(tensors[key]) in secret and key not in private]:
        raise InputError(
            f"{name} leaves these shared, though they are tied to private ones: {listing(tied)}."
        )

    def role(key: str) -> Role:
        if key in private:
            return "private"
        return "frozen" if key in frozen or not tensors[key].is_floating_point() else "shared"

    def kind(key: str) -> Literal["parameter", "buffer", "statistic"]:
        if key in statistics:
            return "statistic"
        return "parameter" if isinstance(tensors[key], nn.Parameter) else "buffer"

    return {
        key: TensorSpec(shape=tuple(tensor.shape), role=role(key), kind=kind(key))
        for key, tensor in tensors.items()
    }


def phases_of(method: Method, model: nn.Module, job: Job) -> list[WiredPhase]:
    phases, name = list(method._phases(model, job) or ()), job.settings.method
    if not phases or len({phase.name for phase in phases}) < len(phases):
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
    return [WiredPhase(**one) for one in fields]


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
