"""How long runs will take, from the time that this machine needs for a few images."""

import math
import time

import torch

from fl_sim.methods.registry import create_runner
from fl_sim.models.devices import autocast, borrowed_process, choose_device
from fl_sim.protocol.plan import Plan
from fl_sim.reports.costs import count_flops
from fl_sim.utils.cores import usable_cores

_IMAGES = 8
_USUAL_TRAINING_COST = 3  # forward passes
# For each run, and for each of its rounds: starting workers, messages and the report.
_OVERHEAD_SECONDS = {"inline": (4, 0.1), "ray": (12, 0.5), "sites": (8, 1.5)}


def seconds_for(plans: list[Plan]) -> list[float]:
    """Real sites are taken to be as fast as this machine."""
    each, estimates, has_features = _seconds_per_image(plans[0]), [], False
    for plan in plans:
        passes = _trained_passes(plan)
        if plan.heads and not (has_features and plan.settings.scope != "pooled"):
            passes += sum(one.n_train + one.n_val + one.n_test for one in plan.split_sizes.values())
            has_features = True
        where = "sites" if plan.settings.federation else plan.settings.engine
        start, by_round = _OVERHEAD_SECONDS[where]
        estimates.append(start + by_round * plan.rounds + each * passes / _speed_up(plan, plans[0]))
    return estimates


def _trained_passes(plan: Plan) -> float:
    """In forward passes of one image."""
    if not (rounds := sum(phase.rounds for phase in plan.phases if not phase.solves)):
        return 0
    settings, held, flops = plan.settings, plan.split_sizes.values(), count_flops(plan)
    cost = flops.training / flops.inference if flops and flops.inference else _USUAL_TRAINING_COST
    share = settings.fraction if settings.scope == "federated" else 1
    training = rounds * settings.local_epochs * share * cost * sum(one.n_train for one in held)
    evaluations = math.ceil(rounds / settings.eval_every) + plan.chooses_round
    return training + evaluations * sum(one.n_val + one.n_test for one in held)


def _speed_up(plan: Plan, timed: Plan) -> float:
    settings, sizes = plan.settings, [one.n_train for one in plan.split_sizes.values()]
    if settings.federation:
        return sum(sizes) / max(sizes)
    if plan.device != "cpu":
        return 1
    alone = settings.engine == "inline" or settings.scope == "pooled"
    workers = 1 if alone else settings.workers or max(1, usable_cores() // settings.threads)
    by_threads: float = (settings.threads / timed.settings.threads) ** 0.8
    return by_threads * min(workers, sum(sizes) / max(sizes))


@torch.no_grad()
def _seconds_per_image(plan: Plan) -> float:
    device, job = choose_device("cpu" if plan.device == "cpu" else "auto"), plan.job
    with borrowed_process():
        torch.set_num_threads(job.settings.threads)
        plain = job.settings.model_copy(update={"compile": False})
        model = create_runner(job.model_copy(update={"settings": plain}), device).model.eval()
        images = torch.zeros(_IMAGES, 3, job.image_size, job.image_size, device=device)
        times = []
        for _ in range(3):
            start = time.perf_counter()
            with autocast(device, job.settings.precision):
                model(images).cpu()
            times.append(time.perf_counter() - start)
    return min(times) / _IMAGES
