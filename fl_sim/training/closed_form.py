"""The client's side of a closed-form head, which is a method and a start for any other."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from fl_sim.aggregation.closed_form import PART, ClosedFormHead, as_classifiers
from fl_sim.aggregation.private_ridge import PrivateRidge, clipped_sums
from fl_sim.io.tensors import Tensors
from fl_sim.models.layers import body_names, classifiers, names_of, overwrite, tensors_of
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import SERVER, Solving
from fl_sim.tasks.registry import task_for
from fl_sim.training.context import TrainingContext
from fl_sim.training.data_loader import FeatureCache, weights_key
from fl_sim.training.phases import ByClient, InternalPhase
from fl_sim.training.trainer import Trainer
from fl_sim.utils.errors import InputError

HEAD = f"{PART}.head"
_PHASE_NAMES = {"statistics": "closed-form", "losses": "closed-form choice"}


def attach(model: nn.Module, job: Job) -> None:
    """Give the model the buffers in which statistics and solutions travel."""
    head, *_ = heads = classifiers(model)
    if not all(isinstance(one, nn.Linear) and one.bias is not None for one in heads):
        raise InputError("a closed-form head needs a linear classifier with a bias.")
    model.add_module(PART, part := nn.Module())
    shapes = (
        task_for(job.settings)
        .closed_form_head(job)
        .shapes(len(job.classes), head.get_parameter("weight").shape[1])
    )
    for name, shape in shapes.items():
        part.register_buffer(name, torch.zeros(shape))


def own_names(model: nn.Module) -> set[str]:
    return {name for name in tensors_of(model) if name.startswith(f"{PART}.")}


def head_names(model: nn.Module) -> tuple[tuple[str, str], ...]:
    """Of each classifier, a second model's included."""
    if not own_names(model):
        return ()
    owners = [one for one in model.children() if type(one) is type(model)]
    heads = [head for owner in (model, *owners) for head in classifiers(owner)]
    return tuple(
        (min(names_of(model, [head.weight])), min(names_of(model, [head.bias]))) for head in heads
    )


def solved_classifiers(names: tuple[tuple[str, str], ...], given: Tensors) -> Tensors:
    """Give the values of the named classifiers, if a solved head is among the given tensors."""
    return as_classifiers(given[HEAD], names) if HEAD in given else {}


def with_solving(
    phases: list[InternalPhase],
    model: nn.Module,
    job: Job,
    key: Callable[[], str] | None,
    heads_shared: bool,
) -> list[InternalPhase]:
    """The rounds that solve for the head, and then a method's own.

    `key` adds to the name under which features are cached. Without it they are not, and a client
    is evaluated through the model's own `forward`.
    """
    rule, own = task_for(job.settings).closed_form_head(job), own_names(model)
    embed = partial(_classifier_input, model)

    replaced = next((one for one in phases if one.fits_head), None)

    @cache
    def feature_cache() -> FeatureCache:
        if replaced and replaced.feature_cache and (plain := replaced.feature_cache(SERVER)):
            return plain
        name = weights_key(model, body_names(model) - own) + key() if key else ""
        return FeatureCache(embed, lambda _, features: classifiers(model)[0](features), name)

    def solving(step: Solving) -> InternalPhase:
        needed = ["head", "log_prior", "choice", *["candidates"] * (step == "losses")]
        return InternalPhase(
            _PHASE_NAMES[step],
            1,
            train=lambda *_: None,
            collect=partial(_contribute, rule, step, feature_cache, job.settings.scope == "alone"),
            personalize=partial(_add_own_prior, rule) if rule.prior == "own" else None,
            sends=lambda _: {f"{PART}.{name}" for name in rule.sent[step]},
            receives=lambda _: {f"{PART}.{name}" for name in needed},
            route=phases[0].route if phases else None,
            feature_cache=lambda _: feature_cache() if key else None,
            everyone=True,
            scheduled=True,
            solves=step,
        )

    rest = set(tensors_of(model)) - own

    def narrowed(select: ByClient | None, *more: str) -> ByClient:
        return lambda client: {*(rest.intersection(select(client)) if select else rest), *more}

    # A head that is private or frozen takes the solution as its initial value, on the client.
    start = () if heads_shared else (HEAD,)
    return [
        solving("statistics"),
        *([solving("losses")] if rule.validates else []),
        *(
            replace(one, sends=narrowed(one.sends), receives=narrowed(one.receives, *start))
            for one in phases
            if one is not replaced
        ),
    ]


def _classifier_input(model: nn.Module, images: Tensor) -> Tensor:
    """Through the model's own `forward`. Distilled DeiT's two classifiers act on their mean."""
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


def _held(model: nn.Module) -> Tensors:
    return {name: one.cpu().numpy() for name, one in model.get_submodule(PART).named_buffers()}


def _store(module: nn.Module, tensors: Tensors) -> None:
    overwrite(module, {name: torch.from_numpy(values) for name, values in tensors.items()})


def _contribute(
    rule: ClosedFormHead,
    step: Solving,
    feature_cache: Callable[[], FeatureCache],
    alone: bool,
    model: nn.Module,
    context: TrainingContext,
) -> None:
    part, held = model.get_submodule(PART), _held(model)
    loader = context.loader if step == "statistics" else context.validation
    classes = len(held["log_prior"])
    if loader is None:
        return
    features = loader.embeddings(model, feature_cache()).cpu().numpy()
    with threadpool_limits(1, "blas"):  # or the last bits would follow the number of cores
        if isinstance(rule, PrivateRidge):
            dp_sgd = context.dp_sgd
            assert dp_sgd
            dp_sgd.non_finite += int((~np.isfinite(features).all(axis=1)).sum())
            targets = loader.task.ridge_targets(loader.targets, classes)
            sums = clipped_sums(features, targets, dp_sgd.units)
            _store(part, rule.released(sums, context.client, dp_sgd.stream))
        elif step == "statistics":
            _store(part, rule.statistics(features, loader.targets, classes))
        else:
            counts = rule.counts(context.loader.targets, classes)
            _store(part, rule.losses(held, features, loader.targets, counts))
        if alone:
            _store(part, solved := rule.solved(_held(model), step))
            _store(model, as_classifiers(solved["head"], head_names(model)))


def _add_own_prior(rule: ClosedFormHead, model: nn.Module, trainer: Trainer) -> None:
    held = _held(model)
    counts = rule.counts(trainer.targets, len(held["log_prior"]))
    head = held["head"].copy()
    head[:, -1] += rule.own_log_prior(held, counts, held["choice"][2]) - held["log_prior"]
    _store(model, as_classifiers(head, head_names(model)))
