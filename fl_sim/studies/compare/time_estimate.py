"""Estimating how long runs will take, from the time that this machine needs for a few images."""

import math
import time

import torch

from fl_sim.methods.registry import create_runner
from fl_sim.models.devices import autocast, choose_device, preserve_torch_state
from fl_sim.protocol.plan import Plan
from fl_sim.reports.costs import count_flops
from fl_sim.utils.cores import usable_cores

_IMAGES = 8
_HEAD_ONLY_COST = 1.25
_USUAL_TRAINING_COST = 3  # forward passes
# For each run, and for each of its rounds: starting workers, messages and the report.
_OVERHEAD_SECONDS = {"inline": (4, 0.1), "ray": (12, 0.5), "sites": (8, 1.5)}


def estimate_seconds(plans: list[Plan], images_per_example: float = 1) -> list[float]:
    """Estimate each run's duration. Real sites are assumed to be as fast as this machine."""
    if not plans:
        return []
    seconds_per_pass = _seconds_per_image(plans[0])
    estimates = []
    has_features = False
    for plan in plans:
        passes = _training_passes(plan)
        reuses_features = has_features and (plan.settings.fold or plan.settings.scope != "pooled")
        if plan.heads and not reuses_features:
            split_sizes = plan.split_sizes.values()
            passes += sum(sizes.n_train + sizes.n_val + sizes.n_test for sizes in split_sizes)
            has_features = True
        engine = "sites" if plan.settings.federation else plan.settings.engine
        per_run, per_round = _OVERHEAD_SECONDS[engine]
        computing = seconds_per_pass * passes * images_per_example / _speed_up(plan, plans[0])
        estimates.append(per_run + per_round * plan.rounds + computing)
    return estimates


def _training_passes(plan: Plan) -> float:
    """Estimate the cost of a run's training rounds, in forward passes of one image."""
    rounds = sum(phase.rounds for phase in plan.phases if not phase.solves)
    if not rounds:
        return 0
    settings = plan.settings
    flops = count_flops(plan)
    cost = flops.training / flops.inference if flops and flops.inference else _USUAL_TRAINING_COST
    share = settings.fraction if settings.scope == "federated" else 1
    trained_images = sum(sizes.n_train for sizes in plan.split_sizes.values())
    scored_images = sum(sizes.n_val + sizes.n_test for sizes in plan.split_sizes.values())
    evaluations = math.ceil(rounds / settings.eval_every)
    if plan.chooses_round:  # the chosen round is evaluated again
        evaluations += 1
    epochs = rounds * settings.local_epochs * share
    if settings.backbone_lr == 0 and settings.augment == "none" and cost < _HEAD_ONLY_COST:
        # The backbone's output is cached, so each image passes through it once.
        head = cost - 1
        return trained_images * (1 + epochs * head) + scored_images * (1 + evaluations * head / 3)
    training = epochs * cost * trained_images
    return training + evaluations * scored_images


def _speed_up(plan: Plan, timed: Plan) -> float:
    """Estimate how many times as fast a run works as the one process that was timed."""
    settings = plan.settings
    images = [sizes.n_train for sizes in plan.split_sizes.values()]
    parallelism = sum(images) / max(images)  # a round waits for its largest client
    if settings.federation:
        return parallelism
    if plan.device != "cpu":
        return 1
    if settings.engine == "inline" or settings.scope == "pooled":
        workers = 1
    else:
        workers = settings.workers or max(1, usable_cores() // settings.threads)
    by_threads: float = (settings.threads / timed.settings.threads) ** 0.8
    return by_threads * min(workers, parallelism)


@torch.no_grad()
def _seconds_per_image(plan: Plan) -> float:
    job = plan.job
    device = choose_device("cpu" if plan.device == "cpu" else "auto")
    with preserve_torch_state():
        torch.set_num_threads(job.settings.threads)
        plain = job.settings.model_copy(update={"compile": False})
        model = create_runner(
            job.model_copy(update={"settings": plain, "frozen_file": ""}), device
        ).model.eval()
        images = torch.zeros(_IMAGES, 3, job.image_size, job.image_size, device=device)
        times = []
        for _ in range(3):
            start = time.perf_counter()
            with autocast(device, job.settings.precision):
                model(images).cpu()
            times.append(time.perf_counter() - start)
    return min(times) / _IMAGES
