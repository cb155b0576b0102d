"""What can be said of a run before it starts."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from timm.models import VisionTransformer

from fl_sim.aggregation.registry import aggregators
from fl_sim.models.factory import model_implied_by
from fl_sim.models.layers import has_random_layers
from fl_sim.models.naming import MINI
from fl_sim.protocol.plan import Plan
from fl_sim.settings.fields import Settings
from fl_sim.tasks.registry import task_for
from fl_sim.training.model_building import LOADING_WARNINGS
from fl_sim.training.model_runner import ModelRunner
from fl_sim.utils.errors import listing

# The highest rates at which all of a pretrained network is usually fine-tuned, by whether it is a
# ViT and whether the optimizer is SGD.
_SAFE_RATES = {(True, False): 1e-4, (True, True): 5e-3, (False, False): 2e-3, (False, True): 0.1}


def warnings_on(runner: ModelRunner, plan: Plan) -> list[str]:
    settings, warnings = plan.settings, []
    sizes = {n: math.prod(s.shape) for n, s in plan.tensors.items() if s.kind == "parameter"}

    def size(names: Iterable[str]) -> int:
        return sum(sizes.get(name, 0) for name in names)

    # By what one client trains: the experts of many would outweigh a frozen network.
    sent = [names for one in plan.phases for names in one.sends.values() or [plan.names("shared")]]
    mostly_frozen = size(plan.names("frozen")) > size(plan.names("private")) + max(map(size, sent))
    if mostly_frozen and not (settings.weights or plan.job.model_code):
        warnings.append(
            f"{settings.method} freezes a network whose weights are random. "
            "Set `weights` for a real result."
        )
    for module in runner.model.modules():
        warnings += getattr(module, LOADING_WARNINGS, ())
    if (
        settings.weights
        and settings.model != MINI
        and not (settings.mean and settings.std)
        and not model_implied_by(settings.weights)
    ):
        warnings.append(
            f"no normalization was found with {Path(settings.weights).name}, so it is the default "
            f"for {settings.model}. If the weights expect another, set `mean` and `std`."
            + _about_heads(runner)
        )
    is_vit = any(isinstance(module, VisionTransformer) for module in runner.model.modules())
    safe = _SAFE_RATES[is_vit, settings.optimizer == "sgd"]
    if settings.weights and not mostly_frozen and settings.lr > safe:
        warnings.append(
            f"{settings.method} fine-tunes all of a pretrained network at lr = {settings.lr:g}, "
            f"which can wreck its features. Try {safe / 5:g}, or the preset `pretrained`."
        )
    if (
        plan.heads
        and not plan.has_validation
        and task_for(settings).closed_form_head(plan.job).validates
    ):
        warnings.append(
            "there are no validation images, so the closed-form head's shrinkage and temperature "
            "are not chosen, and its probabilities will be poor. Raise `val-fraction`."
        )
    if settings.scope == "federated":
        warnings += aggregators.create(settings).client_count_warnings(plan.clients_per_round)
        if settings.aggregator != "mean" and not (plan.uses_aggregator or plan.heads):
            warnings.append(
                f"no weight is sent by every client, so {settings.aggregator} is not used."
            )
        if plan.heads and settings.aggregator != "mean":
            warnings.append(
                f"a closed-form head comes from plain sums, without {settings.aggregator}."
            )
    for phase in plan.phases if settings.aggregator != "mean" else ():
        senders = Counter(name for sent in phase.sends.values() for name in sent)
        if some := [name for name, count in senders.items() if 1 < count < len(phase.sends)]:
            warnings.append(
                f"in the phase '{phase.name}', only some clients send {listing(some, most=3)}, "
                f"so those get the mean, and not {settings.aggregator}."
            )
    return warnings


def _about_heads(runner: ModelRunner) -> str:
    networks = [one for one in runner.model.modules() if isinstance(one, VisionTransformer)]
    if not networks or "num_heads" in runner.job.settings.model_args:
        return ""
    attention: Any = networks[0].blocks[0].attn
    return (
        f" It is also taken to have {attention.num_heads} attention heads, which no tensor can "
        "confirm. If it was trained with another number, set `num_heads` in `model-args`."
    )


def notes_on(runner: ModelRunner) -> list[str]:
    settings = runner.job.settings
    federated = settings.scope == "federated"
    notes = [phase.notice for phase in runner.phases.values() if phase.notice and federated]
    if settings.target and runner.weights.weight_names("private"):
        notes.append(
            f"{settings.method} has no model for an unseen domain, "
            "so the target is left out but not scored."
        )
    if (settings.epsilon or settings.uses_secagg) and not settings.federation:
        notes.append("in a simulation, noise and masks follow from `seed`, and so are no secret.")
    if not settings.epsilon and (settings.delta, settings.clip) != (
        Settings.model_fields["delta"].default,
        Settings.model_fields["clip"].default,
    ):
        notes.append("`delta` and `clip` do nothing without `epsilon`: this run adds no noise.")
    if settings.epsilon and has_random_layers(runner.model):
        notes.append("under `epsilon`, dropout and stochastic depth are off.")
    if settings.aggregator != "mean" and not federated:
        notes.append(f"scope = {settings.scope} combines no uploads, so `aggregator` is ignored.")
    return notes
