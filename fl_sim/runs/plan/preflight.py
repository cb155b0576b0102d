"""Preflight checks: the warnings and notes that are given before a run starts."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from timm.models import Eva, VisionTransformer

from fl_sim.aggregation.registry import aggregators
from fl_sim.models.factory import model_implied_by
from fl_sim.models.layers import has_random_layers
from fl_sim.models.naming import MINI
from fl_sim.protocol.plan import Plan
from fl_sim.settings.fields import Settings
from fl_sim.settings.ignored import ignored_outside_compare
from fl_sim.tasks.registry import task_for
from fl_sim.training.model_building import LOADING_WARNINGS
from fl_sim.training.model_runner import ModelRunner
from fl_sim.utils.errors import listing

# The highest rates at which all of a pretrained network is usually fine-tuned, by whether it is a
# ViT and whether the optimizer is SGD.
_SAFE_RATES = {(True, False): 1e-4, (True, True): 5e-3, (False, False): 2e-3, (False, True): 0.1}


def preflight_warnings(runner: ModelRunner, plan: Plan) -> list[str]:
    """List the warnings that bear on the run's result."""
    return [
        *_weights_warnings(runner, plan),
        *_validation_warnings(plan),
        *_closed_form_warnings(plan),
        *_aggregator_warnings(plan),
    ]


def _weights_warnings(runner: ModelRunner, plan: Plan) -> Iterator[str]:
    settings = plan.settings
    mostly_frozen = _is_mostly_frozen(plan)
    if mostly_frozen and not (settings.weights or settings.init_from or plan.job.model_code):
        yield (
            f"{settings.method} freezes a network whose weights are random. "
            "Set `weights` for a real result."
        )
    for module in runner.model.modules():
        yield from getattr(module, LOADING_WARNINGS, ())
    if not settings.weights:
        return
    vits = [module for module in runner.model.modules() if isinstance(module, VisionTransformer)]
    has_normalization = settings.mean and settings.std
    if settings.model != MINI and not has_normalization and not model_implied_by(settings.weights):
        yield (
            f"no normalization was found with {Path(settings.weights).name}, so it is the default "
            f"for {settings.model}. If the weights expect another, set `mean` and `std`."
            + _assumed_attention_heads(vits, settings)
        )
    is_vit = any(isinstance(module, VisionTransformer | Eva) for module in runner.model.modules())
    safe_rate = _SAFE_RATES[is_vit, settings.optimizer == "sgd"]
    key, rate = (
        ("backbone-lr", settings.backbone_lr) if settings.backbone_lr else ("lr", settings.lr)
    )
    if not mostly_frozen and rate > safe_rate:
        yield (
            f"{settings.method} fine-tunes all of a pretrained network at {key} = {rate:g}, "
            f"which can wreck its features. Try {safe_rate / 5:g}, or the preset `pretrained`."
        )


def _is_mostly_frozen(plan: Plan) -> bool:
    """Compare the frozen parameters with those that one client trains.

    Counting what all the clients train would let many experts outweigh a frozen network.
    """

    def count(names: Iterable[str]) -> int:
        specs = [plan.tensors[name] for name in names if name in plan.tensors]
        return sum(math.prod(spec.shape) for spec in specs if spec.kind == "parameter")

    uploads: list[tuple[str, ...]] = []
    for phase in plan.phases:
        uploads += phase.sends.values() or [plan.names("shared")]
    trained = count(plan.names("private")) + max(map(count, uploads))
    return count(plan.names("frozen")) > trained


def _assumed_attention_heads(vits: list[VisionTransformer], settings: Settings) -> str:
    if not vits or "num_heads" in settings.model_args:
        return ""
    attention: Any = vits[0].blocks[0].attn
    return (
        f" It is also taken to have {attention.num_heads} attention heads, which no tensor can "
        "confirm. If it was trained with another number, set `num_heads` in `model-args`."
    )


def _validation_warnings(plan: Plan) -> Iterator[str]:
    train = sum(sizes.n_train for sizes in plan.split_sizes.values())
    val = sum(sizes.n_val for sizes in plan.split_sizes.values())
    if val > train and plan.settings.val_fraction and not plan.limits:
        yield (
            f"{val:,} images validate, and only {train:,} train. `val-fraction` is a share of all "
            "of a client's images, its test images included, so lower it."
        )


def _closed_form_warnings(plan: Plan) -> Iterator[str]:
    if not plan.heads or plan.has_validation:
        return
    if task_for(plan.settings).closed_form_head(plan.job).validates:
        yield (
            "there are no validation images, so the closed-form head's shrinkage and temperature "
            "are not chosen, and its probabilities will be poor. Raise `val-fraction`."
        )


def _aggregator_warnings(plan: Plan) -> Iterator[str]:
    settings = plan.settings
    federated = settings.scope == "federated"
    if federated and plan.uses_aggregator:
        yield from aggregators.create(settings).client_count_warnings(plan.clients_per_round)
    if settings.aggregator == "mean":
        return
    if federated and plan.heads:
        yield f"a closed-form head comes from plain sums, without {settings.aggregator}."
    elif federated and not plan.uses_aggregator:
        yield f"no weight is sent by every client, so {settings.aggregator} is not used."
    for phase in plan.phases:
        senders = Counter(name for sent in phase.sends.values() for name in sent)
        partly_sent = [name for name, count in senders.items() if 1 < count < len(phase.sends)]
        if partly_sent:
            yield (
                f"in the phase '{phase.name}', only some clients send "
                f"{listing(partly_sent, most=3)}, so those get the mean, and not "
                f"{settings.aggregator}."
            )


def preflight_notes(runner: ModelRunner) -> list[str]:
    """List the notes on settings that may not do what the user expects."""
    settings = runner.job.settings
    federated = settings.scope == "federated"
    notes = [phase.notice for phase in runner.phases.values() if phase.notice and federated]
    notes += ignored_outside_compare(settings)
    if settings.target and runner.weights.weight_names("private"):
        notes.append(
            f"{settings.method} has no model for an unseen domain, "
            "so the target is left out but not scored."
        )
    if (settings.epsilon or settings.uses_secagg) and not settings.federation:
        notes.append(
            "in a simulation, the noise and secure aggregation follow from `seed`, and so are no "
            "secret."
        )
    sets_delta_or_clip = any(
        getattr(settings, key) != Settings.model_fields[key].default for key in ("delta", "clip")
    )
    if sets_delta_or_clip and not settings.epsilon:
        notes.append("`delta` and `clip` do nothing without `epsilon`: this run adds no noise.")
    if settings.epsilon and has_random_layers(runner.model):
        notes.append("under `epsilon`, dropout and stochastic depth are off.")
    if settings.aggregator != "mean" and not federated:
        notes.append(f"scope = {settings.scope} combines no uploads, so `aggregator` is ignored.")
    return notes
