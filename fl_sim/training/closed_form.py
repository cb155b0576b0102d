"""The client's side of a closed-form head, which is both a method and a start for any other."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from fl_sim.aggregation.closed_form import PART, ClosedFormHead, as_classifiers
from fl_sim.aggregation.dp_ridge import DpRidge, clipped_sums
from fl_sim.io.tensors import Tensors
from fl_sim.models.layers import body_names, classifiers, names_of, overwrite, tensors_of
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import SERVER, Solving
from fl_sim.tasks.registry import task_for
from fl_sim.training.context import TrainingContext
from fl_sim.training.feature_cache import FeatureCache, weights_key
from fl_sim.training.phases import ByClient, InternalPhase
from fl_sim.training.trainer import Trainer
from fl_sim.utils.errors import InputError

HEAD = f"{PART}.head"
_PHASE_NAMES = {"statistics": "closed-form", "losses": "closed-form choice"}


def attach(model: nn.Module, job: Job) -> None:
    """Give the model the buffers in which statistics and solutions travel."""
    heads = classifiers(model)
    if not all(isinstance(head, nn.Linear) and head.bias is not None for head in heads):
        raise InputError("a closed-form head needs a linear classifier with a bias.")
    part = nn.Module()
    model.add_module(PART, part)
    solver = task_for(job.settings).closed_form_head(job)
    width = heads[0].get_parameter("weight").shape[1]
    for name, shape in solver.shapes(len(job.classes), width).items():
        part.register_buffer(name, torch.zeros(shape))


def closed_form_names(model: nn.Module) -> set[str]:
    """Name the buffers that `attach` added, if it was called."""
    return {name for name in tensors_of(model) if name.startswith(f"{PART}.")}


def head_names(model: nn.Module) -> tuple[tuple[str, str], ...]:
    """Name the weight and the bias of each classifier, including a personal copy's."""
    if not closed_form_names(model):
        return ()
    owners = [child for child in model.children() if type(child) is type(model)]
    heads = [head for owner in (model, *owners) for head in classifiers(owner)]
    return tuple(
        (min(names_of(model, [head.weight])), min(names_of(model, [head.bias]))) for head in heads
    )


def solved_classifiers(names: tuple[tuple[str, str], ...], given: Tensors) -> Tensors:
    """Give the values of the named classifiers, if a solved head is among the given tensors."""
    return as_classifiers(given[HEAD], names) if HEAD in given else {}


def prepend_solving_phases(
    phases: list[InternalPhase],
    model: nn.Module,
    job: Job,
    cache_key: Callable[[], str] | None,
    heads_shared: bool,
) -> list[InternalPhase]:
    """Put the rounds that solve for the head before a method's phases.

    `cache_key` adds to the key under which features are cached on disk. Without it they are not
    cached, and a client is evaluated through the model's own `forward`.
    """
    solver = task_for(job.settings).closed_form_head(job)
    buffers = closed_form_names(model)
    replaced = next((phase for phase in phases if phase.fits_head), None)

    @cache
    def feature_cache() -> FeatureCache:
        inherited = replaced.feature_cache(SERVER) if replaced and replaced.feature_cache else None
        if inherited:
            return inherited
        return FeatureCache(
            embed=partial(_classifier_input, model),
            finish=lambda _, features: classifiers(model)[0](features),
            key=weights_key(model, body_names(model) - buffers) + cache_key() if cache_key else "",
        )

    def solving_phase(step: Solving) -> InternalPhase:
        needed = ["head", "log_prior", "choice"]
        if step == "losses":
            needed.append("candidates")
        is_alone = job.settings.scope == "alone"
        return InternalPhase(
            _PHASE_NAMES[step],
            1,
            train=lambda *_: None,
            collect=partial(_collect, solver, step, feature_cache, is_alone),
            personalize=partial(_add_own_prior, solver) if solver.prior == "own" else None,
            sends=lambda _: {f"{PART}.{name}" for name in solver.sent[step]},
            receives=lambda _: {f"{PART}.{name}" for name in needed},
            route=phases[0].route if phases else None,
            feature_cache=lambda _: feature_cache() if cache_key else None,
            everyone=True,
            scheduled=True,
            solves=step,
        )

    result = [solving_phase("statistics")]
    if solver.validates:
        result.append(solving_phase("losses"))
    weights = set(tensors_of(model)) - buffers
    # A head that is private or frozen takes the solution as its initial value, on the client.
    solution = set() if heads_shared else {HEAD}
    for phase in phases:
        if phase is not replaced:
            sends = _restrict(phase.sends, weights, always=set())
            receives = _restrict(phase.receives, weights, always=solution)
            result.append(replace(phase, sends=sends, receives=receives))
    return result


def _restrict(select: ByClient | None, allowed: set[str], always: set[str]) -> ByClient:
    """Limit a phase's `sends` or `receives` to the allowed names, and then add some."""
    if select is None:
        return lambda _: allowed | always
    return lambda client: allowed.intersection(select(client)) | always


def _classifier_input(model: nn.Module, images: Tensor) -> Tensor:
    """Capture the features that the model's own `forward` gives to its classifier.

    Distilled DeiT has two classifiers, and the features are then the mean of their inputs.
    """
    seen: list[Tensor] = []
    hooks = [
        head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        for head in classifiers(model)
    ]
    try:
        model.forward(images)
    finally:
        for hook in hooks:
            hook.remove()
    return torch.stack(seen).mean(dim=0)


def _read_buffers(model: nn.Module) -> Tensors:
    buffers = model.get_submodule(PART).named_buffers()
    return {name: buffer.cpu().numpy() for name, buffer in buffers}


def _store(module: nn.Module, tensors: Tensors) -> None:
    overwrite(module, {name: torch.from_numpy(values) for name, values in tensors.items()})


def _collect(
    solver: ClosedFormHead,
    step: Solving,
    feature_cache: Callable[[], FeatureCache],
    is_alone: bool,
    model: nn.Module,
    context: TrainingContext,
) -> None:
    """Write a client's sums for one step into the buffers. A client alone also solves them."""
    part = model.get_submodule(PART)
    buffers = _read_buffers(model)
    loader = context.loader if step == "statistics" else context.validation
    classes = len(buffers["log_prior"])
    if loader is None:
        return
    features = loader.embeddings(model, feature_cache()).cpu().numpy()
    with threadpool_limits(1, "blas"):  # or the last bits would follow the number of cores
        if isinstance(solver, DpRidge):
            dp_sgd = context.dp_sgd
            assert dp_sgd
            dp_sgd.non_finite += int((~np.isfinite(features).all(axis=1)).sum())
            targets = loader.task.ridge_targets(loader.targets, classes)
            sums = clipped_sums(features, targets, dp_sgd.units)
            _store(part, solver.released(sums, context.client, dp_sgd.stream))
        elif step == "statistics":
            _store(part, solver.statistics(features, loader.targets, classes))
        else:
            counts = solver.counts(context.loader.targets, classes)
            _store(part, solver.losses(buffers, features, loader.targets, counts))
        if is_alone:
            solved = solver.solved(_read_buffers(model), step)
            _store(part, solved)
            _store(model, as_classifiers(solved["head"], head_names(model)))


def _add_own_prior(solver: ClosedFormHead, model: nn.Module, trainer: Trainer) -> None:
    """Replace the common class prior in the head's bias with the client's own."""
    buffers = _read_buffers(model)
    counts = solver.counts(trainer.targets, len(buffers["log_prior"]))
    head = buffers["head"].copy()
    head[:, -1] += (
        solver.own_log_prior(buffers, counts, buffers["choice"][2]) - buffers["log_prior"]
    )
    _store(model, as_classifiers(head, head_names(model)))
