"""The checks that refuse a model or a plan that could not run, before any training."""

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from fl_sim.aggregation.aggregator import Mean
from fl_sim.aggregation.registry import aggregators
from fl_sim.data.augmentation import Augmentation
from fl_sim.protocol.plan import Plan
from fl_sim.server.client_sampler import participants
from fl_sim.tasks.registry import task_for
from fl_sim.training.model_runner import ModelRunner
from fl_sim.utils.errors import InputError, RunError, describe_exception
from fl_sim.utils.limits import SAMPLED_IMAGES
from fl_sim.utils.seeds import derive_rng


def check_forward_pass(runner: ModelRunner) -> int:
    """Check the model's output for one image, and return the bytes of its activations."""
    job = runner.job
    sizes = []

    def record_size(layer: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        is_leaf = next(layer.children(), None) is None
        if is_leaf and isinstance(output, Tensor) and not any(output is one for one in inputs):
            sizes.append(output.nbytes)

    try:
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            register_module_forward_hook(record_size),
        ):
            output = runner.model.eval()(torch.zeros(1, 3, job.image_size, job.image_size))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(
            f"{job.settings.model} cannot take images of image-size {job.image_size}: {error}"
        ) from error
    task_for(job.settings).check_output(output, job)
    if job.model_code and output.min() >= 0 and (output.sum(dim=1) - 1).abs().max() < 1e-5:
        raise InputError(f"{job.settings.model} gives probabilities, not logits. Drop its softmax.")
    has_bags = job.examples != "image" and task_for(job.settings).pools_bags
    return sum(sizes) * (SAMPLED_IMAGES if has_bags else 1)


def try_own_code(plan: Plan) -> None:
    """Call a user's sampler and augmentation once, so that their faults show before training."""
    settings = plan.settings
    try:
        participants(plan, plan.rounds)
    except RunError as error:
        raise InputError(str(error)) from error
    if not settings.own_augmentation:
        return
    images = torch.zeros(2, 3, plan.job.image_size, plan.job.image_size)
    targets = torch.from_numpy(
        task_for(settings).blank_targets(2, len(plan.job.classes), plan.job.image_size)
    )
    try:
        Augmentation(settings.augment).transformed(images, targets, derive_rng(0))
    except InputError:
        raise
    except Exception as error:  # a user's function may raise anything
        raise InputError(
            f"augment '{settings.own_augmentation}' failed on (images, targets): "
            f"{describe_exception(error)}"
        ) from error


def require_aggregator_used(plan: Plan) -> None:
    """Refuse a user's aggregator that would be unused. It gets only what every client sends."""
    settings = plan.settings
    if plan.method_aggregates and settings.aggregator != "mean":
        raise InputError(f"{settings.method} has an aggregator of its own. Leave out `aggregator`.")
    if settings.scope != "federated" or aggregators.is_built_in(settings):
        return
    if not plan.uses_aggregator:
        raise InputError(
            f"the aggregator {settings.aggregator} would never be called, since {settings.method} "
            "has no weight that every client trains and sends. Leave out `aggregator`."
        )


def require_secagg_support(plan: Plan, runner: ModelRunner) -> None:
    start = f"`secure-aggregation` cannot be used: {plan.settings.method}"
    for phase in plan.phases:
        if any(len(set(names.values())) > 1 for names in (phase.sends, phase.receives)):
            raise InputError(f"{start} exchanges other tensors with each site in '{phase.name}'.")
    if plan.method_aggregates:
        raise InputError(
            f"{start} has an aggregator of its own, which may read each site's update."
        )
    if type(runner.method.statistics_rule()) is not Mean:
        raise InputError(f"{start} has a rule of its own, which may read each site's statistics.")
