"""Planning: the checks and decisions before an engine starts. It writes no run folder."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch

from fl_sim.aggregation.registry import aggregators
from fl_sim.data.augmentation import own_function_code
from fl_sim.data.checks.classes import ONE_CLASS
from fl_sim.data.selections import ClientData, count, count_for, fingerprint
from fl_sim.data.split_record import SplitRecord
from fl_sim.data.subgroups import Subgroups
from fl_sim.engines.ray import cluster_address
from fl_sim.io.tensors import Tensors
from fl_sim.methods.registry import create_runner, methods
from fl_sim.models import own_network
from fl_sim.models.devices import choose_device
from fl_sim.privacy.validation import require_enough_sites
from fl_sim.protocol.job import ExampleKind, Job
from fl_sim.protocol.plan import POOL, RUN_FORMAT, Leaks, PhasePlan, Plan, SplitSizes
from fl_sim.protocol.privacy import Limit
from fl_sim.protocol.volumes import VolumeForm
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.plan.earlier_model import EarlierModel, ancestors_of
from fl_sim.runs.plan.noise_calibration import with_budgets
from fl_sim.runs.plan.preflight import preflight_notes, preflight_warnings
from fl_sim.runs.plan.server_images import refuse_target_images, server_data_notes
from fl_sim.runs.plan.splitting import split_data
from fl_sim.runs.plan.starting_point import StartingPoint
from fl_sim.runs.plan.validation import (
    check_forward_pass,
    require_aggregator_used,
    require_secagg_support,
    try_own_code,
)
from fl_sim.server.client_sampler import client_samplers
from fl_sim.settings.fields import Settings
from fl_sim.tasks.registry import score_options
from fl_sim.training.closed_form import head_names
from fl_sim.training.fingerprints import (
    argument_files,
    describe_weights,
    file_digest,
    weights_fingerprint,
)
from fl_sim.training.memory_check import check_model_fits
from fl_sim.training.model_building import initialize
from fl_sim.training.model_runner import ModelRunner
from fl_sim.training.phases import InternalPhase
from fl_sim.utils.code_hashes import import_root
from fl_sim.utils.diagnostics import UNUSED_PATIENTS, clients_of
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.seeds import digest


@dataclass(frozen=True)
class Prepared:
    """A run that is ready to start: its plan, its images and its initial weights."""

    plan: Plan
    data: dict[str, ClientData]
    """The images that this machine holds. In a simulation, those are everyone's."""
    cached_initial: Tensors | None
    subgroups: Subgroups = field(default_factory=dict)
    earlier_split: SplitRecord | None = None
    """The split that the run keeps, from the run that it starts from."""

    @property
    def initial(self) -> Tensors:
        """The shared tensors' initial values. They are built again if they were released."""
        if self.cached_initial is not None:
            return self.cached_initial
        job = self.plan.job
        runner = _initial_runner(job)
        if weights_fingerprint(runner.method, job) != self.plan.fingerprints["weights"]:
            raise InputError(f"{describe_weights(job.settings)} have changed since the check.")
        start = _starting_point(runner)
        shared = runner.weights.read(runner.weights.names("shared"))
        return shared | dict(start.shared) if start else shared

    def starting_point(self) -> StartingPoint | None:
        job = self.plan.job
        return _starting_point(_initial_runner(job)) if job.ancestors else None

    def without_weights(self) -> Self:
        """Release the initial weights, since a sweep cannot hold a model for each of its cells."""
        return replace(self, cached_initial=None)


def plan_simulation(settings: Settings) -> Prepared:
    """Split the data and plan a simulation. The settings must be resolved."""
    _local_device(settings)  # a missing device is reported before any image is decoded
    split = split_data(settings)
    examples = split.cache.example_kind, split.cache.volume_form
    job = make_job(split.settings, split.classes, tuple(split.clients), split.image_size, *examples)
    score_options(job)  # it raises if `positive` does not suit the classes
    split_sizes = {
        name: count_for(data, settings, job.classes) for name, data in split.clients.items()
    }
    fingerprints = {f"images of {name}": fingerprint(data) for name, data in split.clients.items()}
    stored_size = split.cache.size
    parties = split.parties()
    pool = count_for(parties[POOL], settings) if POOL in parties else None
    plan, initial = plan_job(
        job, split_sizes, split.server, fingerprints, split.notes, split.warnings, stored_size, pool
    )
    data_checks = {
        "patients": split.patients,
        "patients_by_client": split.patients_by_client,
        "one_class_clients": clients_of(split.diagnostics, ONE_CLASS),
        "leaks": Leaks(
            indices=tuple(split.duplicates.leaked.tolist()),
            unused_patients=any(item.code == UNUSED_PATIENTS for item in split.diagnostics),
        ),
    }
    plan = plan.model_copy(update=data_checks)
    return Prepared(plan, parties, initial, split.subgroups, split.earlier)


def make_job(
    settings: Settings,
    classes: tuple[str, ...],
    clients: tuple[str, ...],
    image_size: int,
    examples: ExampleKind = "image",
    volumes: VolumeForm | None = None,
) -> Job:
    return Job(
        run_id="",
        settings=settings,
        classes=classes,
        clients=clients,
        image_size=image_size,
        examples=examples,
        volumes=volumes,
        method_root=methods.root(settings),
        method_code=methods.code(settings),
        model_code=own_network.code_hash(settings.model, settings.model_args, len(classes)),
        model_root=own_network.import_root(settings.model),
        augment_root=import_root(settings.own_augmentation) if settings.own_augmentation else "",
        augment_code=own_function_code(settings.own_augmentation),
        ancestors=ancestors_of(settings),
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
    """Build and check the model, and return the plan with the shared tensors' initial values."""
    settings = job.settings
    refuse_target_images(job, server)
    require_enough_sites(settings, len(job.clients))
    check_model_fits(methods.create(settings, job.method_root), job)
    runner = _initial_runner(job)
    shared = runner.weights.read(runner.weights.names("shared"))
    initial = {name: tensor.copy() for name, tensor in shared.items()}
    start = _starting_point(runner)
    if start:
        start.check()
        initial |= {name: tensor.copy() for name, tensor in start.shared.items()}
        notes, warnings = [*notes, *start.notes()], [*warnings, *start.warnings()]
        fingerprints = fingerprints | {"the model in init-from": start.fingerprint}
        if start.frozen:
            job = job.model_copy(
                update={"frozen_file": str(RunFolder(Path(settings.out)).frozen_file)}
            )
    activation_bytes = check_forward_pass(runner)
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
        sampler_root=client_samplers.root(settings),
        sampler_code=client_samplers.code(settings),
        method_aggregates=runner.method.weights_rule() is not None,
        has_client_models=_has_client_models(runner),
        split_sizes=split_sizes,
        server=count(server),
        tensors=runner.weights.specs,
        heads=head_names(runner.model),
        chooses_round=settings.patience is not None,
        phases=tuple(_plan_phase(runner, phase) for phase in phases),
        fingerprints=fingerprints,
        stored_size=stored_size or (job.image_size, job.image_size),
        device=_local_device(settings),
        activation_bytes=activation_bytes,
        notes=(*notes, *preflight_notes(runner), *server_data_notes(job, server)),
        warnings=tuple(warnings),
        limits=limits or {},
    )
    if plan.chooses_round and split_sizes and not plan.has_validation:
        raise InputError(
            "`patience` reads validation images, and there are none. Raise `val-fraction`."
        )
    require_aggregator_used(plan)
    try_own_code(plan)
    if settings.uses_secagg:
        require_secagg_support(plan, runner)
    plan = plan.model_copy(update={"warnings": (*warnings, *preflight_warnings(runner, plan))})
    return with_budgets(plan, runner, {POOL: pool} if pool else split_sizes), initial


def _has_client_models(runner: ModelRunner) -> bool:
    method, settings = runner.method, runner.job.settings
    rules = method.weights_rule() or aggregators.create(settings), method.statistics_rule()
    return settings.scope == "federated" and any(rule.personalizes for rule in rules)


def _local_device(settings: Settings) -> str:
    """Choose this machine's device. With real sites or a cluster, `device` applies only to them."""
    is_for_others = (settings.federation or cluster_address(settings)) and settings.device != "cpu"
    return choose_device("auto" if is_for_others else settings.device).type


def _initial_runner(job: Job) -> ModelRunner:
    """Build the model as it would be without `init-from`."""
    job = job.model_copy(update={"frozen_file": ""})
    runner = create_runner(job, torch.device("cpu"), speedups=False)
    initialize(runner.method, runner.model, job)
    return runner


def _starting_point(runner: ModelRunner) -> StartingPoint | None:
    settings = runner.job.settings
    return StartingPoint(EarlierModel.named_by(settings), runner) if settings.init_from else None


def _plan_phase(runner: ModelRunner, phase: InternalPhase) -> PhasePlan:
    clients, settings, weights = runner.job.clients, runner.job.settings, runner.weights
    pooled = False
    if settings.scope == "pooled":
        # A phase in which clients send different tensors, such as A2XP's experts, is never pooled.
        pooled = len({tuple(weights.sent_by(client, phase)) for client in clients}) == 1
    senders = (POOL,) if pooled else clients
    for tensor_names in filter(None, (phase.sends, phase.receives)):
        named = {name for client in clients for name in tensor_names(client)}
        unknown = sorted(named - set(weights.specs))
        if unknown:
            raise InputError(
                f"the phase '{phase.name}' names tensors that the model lacks: {listing(unknown)}."
            )
    receives, sends = {}, {}
    if phase.receives:
        receives = {
            name: tuple(weights.received_by(name, phase))
            for name in dict.fromkeys(clients + senders)
        }
    if phase.sends:
        sends = {name: tuple(weights.sent_by(name, phase)) for name in senders}
    return PhasePlan(
        name=phase.name,
        rounds=phase.rounds,
        on_server=phase.on_server,
        everyone=phase.everyone,
        scheduled=phase.scheduled or settings.schedule != "constant",
        pooled=pooled,
        solves=phase.solves,
        receives=receives,
        sends=sends,
    )
