"""The DP mechanisms of a whole run. The server plans with them, and a site checks them."""

import math
from collections import Counter
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from fl_sim.data.selections import Selection
from fl_sim.privacy.gaussian import head_noise, release_noise
from fl_sim.privacy.secure_random import Stream
from fl_sim.protocol.privacy import Costs, Limit, Mechanism, merged
from fl_sim.tasks.registry import task_for
from fl_sim.training.dp_sgd import DpSgd
from fl_sim.training.phases import InternalPhase

if TYPE_CHECKING:
    from fl_sim.training.model_runner import ModelRunner


def round_cost(runner: "ModelRunner", phase: InternalPhase, units: int, noise: float) -> Mechanism:
    """Describe the mechanism of one round, on a client that has so many training units."""
    if not phase.trains:
        return Mechanism(noise=head_noise(runner.job), rate=1, steps=1)
    settings = runner.job.settings
    steps_per_epoch = math.ceil(units / settings.batch_size)
    steps = steps_per_epoch * runner.method.epochs_per_round(settings)
    return Mechanism(noise=noise, rate=1 / steps_per_epoch, steps=steps)


def dp_sgd_for(
    runner: "ModelRunner", client: str, phase: InternalPhase, images: Selection, secret: bytes
) -> DpSgd:
    """Set up one client's round of DP-SGD, with noise that `secret` seeds."""
    settings = runner.job.settings
    patients, units = np.unique(images.patients(), return_inverse=True)
    stated_units = images.stated.training_units if images.stated else len(patients)
    pools_bags = images.cache.example_kind != "image" and task_for(settings).pools_bags
    return DpSgd(
        stream=Stream(secret),
        units=units if pools_bags else units[images.images()[1]],
        cost=round_cost(runner, phase, stated_units, runner.job.noise[client]),
        clip=settings.clip,
        stated_units=stated_units,
        # A Poisson batch exceeds its expected size half of the time, so leave room. A bag goes by
        # itself, since its gradient is the sum of all that its pass gives.
        images_per_pass=1 if images.is_isolated or pools_bags else 2 * settings.batch_size,
    )


def rounds_trained(runner: "ModelRunner", parties: list[str]) -> dict[str, tuple[int, ...]]:
    """Count, for each party and phase, the rounds in which the seed has it train."""
    job = runner.job
    first = 1
    by_phase = []
    is_sampled = job.settings.scope == "federated" and job.clients_per_round < len(job.clients)
    for phase in runner.phases.values():
        if is_sampled and not phase.everyone:
            rounds = range(first, first + phase.rounds)
            by_phase.append(Counter(name for number in rounds for name in job.sample(number)))
        else:
            by_phase.append(Counter(dict.fromkeys(parties, phase.rounds)))
        first += phase.rounds
    return {name: tuple(counts[name] for counts in by_phase) for name in parties}


def training_costs(
    runner: "ModelRunner", rounds: tuple[int, ...], units: int, noise: float
) -> tuple[Mechanism, ...]:
    """List the mechanisms of one party's training.

    `rounds` has the number of rounds that it trains in each phase, and `noise` is the noise
    multiplier of its gradients.
    """
    mechanisms = []
    for phase, count in zip(runner.phases.values(), rounds, strict=True):
        if count:
            per_round = round_cost(runner, phase, units, noise)
            mechanisms.append(per_round.model_copy(update={"steps": per_round.steps * count}))
    return merged(mechanisms)


def score_costs(runner: "ModelRunner", limit: Limit) -> Costs:
    """List the mechanisms that release a site's scores, by split.

    The test scores spend the run's epsilon once. All the validation scores together spend it once.
    """
    if limit.exact_scores:
        return {}
    noise = release_noise(runner.job)
    costs: Costs = {"test": (Mechanism(noise=noise, rate=1, steps=1),)}
    if limit.val_fraction:
        steps = _evaluations(runner) if runner.job.settings.patience else 1
        costs["val"] = (Mechanism(noise=noise * math.sqrt(steps), rate=1, steps=steps),)
    return costs


def _evaluations(runner: "ModelRunner") -> int:
    """Count the evaluated rounds: every `eval-every`th one, and the last of each phase."""
    every = runner.job.settings.eval_every
    ends = list(accumulate(phase.rounds for phase in runner.phases.values()))
    return ends[-1] // every + sum(end % every != 0 for end in ends)
