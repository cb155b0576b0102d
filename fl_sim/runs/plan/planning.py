"""Everything that can be checked and decided before an engine starts. It writes no run folder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from fl_sim.aggregation.mean import Mean
from fl_sim.aggregation.registry import aggregators
from fl_sim.data.checks.classes import ONE_CLASS
from fl_sim.data.selections import ClientData, count, count_for
from fl_sim.engines.ray import cluster_address
from fl_sim.io.tensors import Tensors
from fl_sim.methods.registry import create_runner, methods
from fl_sim.models import own_network
from fl_sim.models.devices import choose_device
from fl_sim.privacy.validation import require_enough_sites
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import POOL, RUN_FORMAT, Leaks, PhasePlan, Plan, SplitSizes
from fl_sim.protocol.privacy import Limit
from fl_sim.runs.plan.preflight import notes_on, warnings_on
from fl_sim.runs.plan.privacy_budgets import with_budgets
from fl_sim.runs.plan.server_images import notes_on_server_images, refuse_target_images
from fl_sim.runs.plan.splitting import split_data
from fl_sim.settings.fields import Settings
from fl_sim.training.closed_form import head_names
from fl_sim.training.fingerprints import (
    argument_files,
    describe_weights,
    file_digest,
    fingerprint,
    weights_fingerprint,
)
from fl_sim.training.memory_check import require_room
from fl_sim.training.model_building import initialize
from fl_sim.training.model_runner import ModelRunner
from fl_sim.training.phases import InternalPhase
from fl_sim.utils.diagnostics import clients_of
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.seeds import digest


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    data: dict[str, ClientData]
    """The images that this machine holds: in simulation, everyone's."""
    held_initial: Tensors | None

    @property
    def initial(self) -> Tensors:
        """The shared tensors' first values."""
        if self.held_initial is not None:
            return self.held_initial
        runner = _first_bench(job := self.plan.job)
        if weights_fingerprint(runner.method, job) != self.plan.fingerprints["weights"]:
            raise InputError(f"{describe_weights(job.settings)} have changed since the check.")
        return runner.weights.read(runner.weights.names("shared"))

    def lightened(self) -> Self:
        """For a sweep, which cannot hold a model for each of its cells."""
        return replace(self, held_initial=None)


def plan_simulation(settings: Settings) -> Prepared:
    """From resolved settings."""
    _own_device(settings)
    split = split_data(settings)
    job = make_job(split.settings, split.classes, tuple(split.clients), split.image_size)
    split_sizes = {
        name: count_for(data, settings, job.classes) for name, data in split.clients.items()
    }
    fingerprints = {f"images of {name}": fingerprint(data) for name, data in split.clients.items()}
    stored_size = split.clients[job.clients[0]]["train"].cache.size
    parties = split.parties()
    pool = count_for(parties[POOL], settings) if POOL in parties else None
    plan, initial = plan_job(
        job, split_sizes, split.server, fingerprints, split.notes, split.warnings, stored_size, pool
    )
    found = {
        "patients": split.patients,
        "one_class_clients": clients_of(split.diagnostics, ONE_CLASS),
        "leaks": Leaks(indices=tuple(split.duplicates.leaked.tolist())),
    }
    return Prepared(plan.model_copy(update=found), parties, initial)


def make_job(
    settings: Settings, classes: tuple[str, ...], clients: tuple[str, ...], image_size: int
) -> Job:
    return Job(
        run_id="",
        settings=settings,
        classes=classes,
        clients=clients,
        image_size=image_size,
        method_root=methods.root(settings),
        method_code=methods.code(settings),
        model_code=own_network.code_of(settings.model, settings.model_args, len(classes)),
        model_root=own_network.root_of(settings.model),
    )


def plan_job(
    job: Job,
    split_sizes: dict[str, SplitSizes],
    server: ClientData,
    fingerprints: dict[str, str],
    notes: list[str],
    warnings: Sequence[str] = (),
    stored_size: tuple[int, int] | None = None,
    pool: SplitSizes | None = None,
    limits: dict[str, Limit] | None = None,
) -> tuple[Plan, Tensors]:
    """The plan, and the shared tensors' first values."""
    settings = job.settings
    refuse_target_images(job, server)
    require_enough_sites(settings, len(job.clients))
    require_room(methods.create(settings, job.method_root), job)
    runner = _first_bench(job)
    initial = {
        name: t.copy() for name, t in runner.weights.read(runner.weights.names("shared")).items()
    }
    activation_bytes = _try_a_batch(runner)
    phases = list(runner.phases.values())
    if settings.server_data and not any(phase.on_server for phase in phases):
        raise InputError(
            f"server-data is for a2xp. The method {settings.method} trains nothing on the server."
        )
    fingerprints = fingerprints | {
        "classes": digest(job.classes),
        "images of the server": fingerprint(server),
        "weights": weights_fingerprint(runner.method, job),
        "files in method-args": digest(
            [file_digest(Path(path)) for path in argument_files(settings).values()]
        ),
    }
    plan = Plan(
        first_format=RUN_FORMAT,
        job=job,
        aggregator_root=aggregators.root(settings),
        aggregator_code=aggregators.code(settings),
        split_sizes=split_sizes,
        server=count(server),
        tensors=runner.weights.specs,
        heads=head_names(runner.model),
        chooses_round=settings.patience is not None,
        phases=tuple(_plan_phase(runner, phase) for phase in phases),
        fingerprints=fingerprints,
        stored_size=stored_size or (job.image_size, job.image_size),
        device=_own_device(settings),
        activation_bytes=activation_bytes,
        notes=(*notes, *notes_on(runner), *notes_on_server_images(job, server)),
        warnings=tuple(warnings),
        limits=limits or {},
    )
    if plan.chooses_round and split_sizes and not plan.has_validation:
        raise InputError(
            "`patience` reads validation images, and there are none. Raise `val-fraction`."
        )
    _require_aggregator_used(plan)
    if settings.uses_secagg:
        _require_maskable(plan, runner)
    plan = plan.model_copy(update={"warnings": (*warnings, *warnings_on(runner, plan))})
    return with_budgets(plan, runner, {POOL: pool} if pool else split_sizes), initial


def _require_aggregator_used(plan: Plan) -> None:
    """The aggregator gets only the weights that every client sends, and the rest get the mean."""
    settings = plan.settings
    if settings.scope != "federated" or aggregators.is_built_in(settings):
        return
    if not plan.uses_aggregator:
        raise InputError(
            f"the aggregator {settings.aggregator} would never be called, since {settings.method} "
            "has no weight that every client trains and sends. Leave out `aggregator`."
        )


def _require_maskable(plan: Plan, runner: ModelRunner) -> None:
    start = f"`secure-aggregation` cannot be used: {plan.settings.method}"
    for phase in plan.phases:
        if any(len(set(names.values())) > 1 for names in (phase.sends, phase.receives)):
            raise InputError(f"{start} exchanges other tensors with each site in '{phase.name}'.")
    if type(runner.method.statistics_rule()) is not Mean:
        raise InputError(f"{start} has a rule of its own, which may read each site's statistics.")


def _own_device(settings: Settings) -> str:
    """With real sites or a cluster, `device` is for them: this machine need not have it."""
    is_for_others = (settings.federation or cluster_address(settings)) and settings.device != "cpu"
    return choose_device("auto" if is_for_others else settings.device).type


def _first_bench(job: Job) -> ModelRunner:
    runner = create_runner(job, torch.device("cpu"), speedups=False)
    initialize(runner.method, runner.model, job)
    return runner


def _try_a_batch(runner: ModelRunner) -> int:
    """Returns the bytes of one image's activations."""
    job, sizes = runner.job, []

    def count(layer: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        is_leaf = next(layer.children(), None) is None
        if is_leaf and isinstance(output, Tensor) and not any(output is one for one in inputs):
            sizes.append(output.nbytes)

    try:
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            register_module_forward_hook(count),
        ):
            output = runner.model.eval()(torch.zeros(1, 3, job.image_size, job.image_size))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(
            f"{job.settings.model} cannot take images of image-size {job.image_size}: {error}"
        ) from error
    if (shape := tuple(getattr(output, "shape", ()))) != (1, len(job.classes)):
        raise InputError(
            f"{job.settings.model} gives outputs shaped {shape}, not one score for each class."
        )
    if job.model_code and output.min() >= 0 and abs(output.sum() - 1) < 1e-5:
        raise InputError(f"{job.settings.model} gives probabilities, not logits. Drop its softmax.")
    return sum(sizes)


def _plan_phase(runner: ModelRunner, phase: InternalPhase) -> PhasePlan:
    parties, settings = runner.job.clients, runner.job.settings
    # A2XP's experts are each a domain's own, however the rest is trained.
    pooled = (
        settings.scope == "pooled"
        and len({tuple(runner.weights.sent_by(c, phase)) for c in parties}) == 1
    )
    senders = (POOL,) if pooled else parties
    for select in filter(None, (phase.sends, phase.receives)):
        if unknown := sorted(
            {name for one in parties for name in select(one)} - set(runner.weights.specs)
        ):
            raise InputError(
                f"the phase '{phase.name}' names tensors that the model lacks: {listing(unknown)}."
            )
    return PhasePlan(
        name=phase.name,
        rounds=phase.rounds,
        on_server=phase.on_server,
        everyone=phase.everyone,
        scheduled=phase.scheduled or settings.schedule != "constant",
        pooled=pooled,
        solves=phase.solves,
        receives={
            name: tuple(runner.weights.received_by(name, phase))
            for name in dict.fromkeys(parties + senders)
            if phase.receives
        },
        sends={name: tuple(runner.weights.sent_by(name, phase)) for name in senders if phase.sends},
    )
