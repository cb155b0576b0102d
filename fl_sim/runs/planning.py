"""Everything that can be checked and decided before an engine starts. It writes no run folder."""

import hashlib
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from fl_sim.basics.errors import InputError
from fl_sim.basics.seeds import derive_seed, digest
from fl_sim.basics.tensor_files import Tensors
from fl_sim.config import RawSettings, Settings, is_weights_file, validate
from fl_sim.data.listing import file_stamp
from fl_sim.data.selections import ClientData, count
from fl_sim.methods.base import Method, Phase
from fl_sim.methods.footprint import require_room
from fl_sim.methods.registry import (
    create_method,
    method_class,
    method_code,
    method_root,
    with_all_arguments,
)
from fl_sim.methods.workbench import Workbench
from fl_sim.models.devices import choose_device
from fl_sim.models.factory import model_implied_by
from fl_sim.models.weights import weights_file
from fl_sim.plan import RUN_FORMAT, Holding, Job, PhasePlan, Plan, TensorSpec
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.releases import FORMER_DEFAULTS, kept_defaults
from fl_sim.runs.resuming import identity
from fl_sim.runs.splitting import split_data


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    data: dict[str, ClientData]
    """The images that this machine holds: in simulation, everyone's."""
    initial: Tensors


def resolve(raw: RawSettings) -> Settings:
    """Validated settings, with the defaults that depend on the method filled in."""
    plain = validate(raw)
    defaults = dict(method_class(plain.method, str(Path.cwd()))._defaults)
    if model := model_implied_by(plain.weights):
        defaults["model"] = model
    settings = _as_it_began(with_all_arguments(validate(defaults | raw)), plain.method_args)
    return settings.model_copy(update={"out": settings.out or str(_default_out(settings))})


def _as_it_began(settings: Settings, given: dict[str, Any]) -> Settings:
    """With a method's former defaults, if this command began a run when they held."""
    former = {k: v for k, v in FORMER_DEFAULTS.get(settings.method, {}).items() if k not in given}
    then = settings.model_copy(update={"method_args": settings.method_args | former})
    kept = former and defaults_kept_in(RunFolder(Path(then.out or _default_out(then))))
    return then if kept == former else settings


def defaults_kept_in(folder: RunFolder) -> dict[str, Any]:
    has_begun = folder.plan_file.exists() and folder.has_progress()
    return kept_defaults(folder.read_plan()) if has_begun else {}


def _default_out(settings: Settings) -> Path:
    """The same for the same command, so that repeating it resumes."""
    label = re.sub(r"[^\w-]+", "-", f"{settings.method}-{Path(settings.data).stem}")
    mark = digest(identity(settings, with_paths=True), settings.rounds)[:6]
    return Path.cwd() / "runs" / f"{label}-{mark}"


def plan_simulation(raw: RawSettings) -> Prepared:
    settings = resolve(raw)
    choose_device(settings.device)
    split = split_data(settings)
    job = make_job(split.settings, split.classes, tuple(split.clients), split.image_size)
    holdings = {name: count(data, job.classes) for name, data in split.clients.items()}
    fingerprints = {f"images of {name}": fingerprint(data) for name, data in split.clients.items()}
    stored_size = split.clients[job.clients[0]]["train"].cache.size
    plan, initial = plan_job(
        job, holdings, split.server, fingerprints, split.notes, split.warnings, stored_size
    )
    for remark in create_method(settings)._remarks(raw.get("method_args", ())):
        logging.getLogger("fl_sim").warning("%s", remark)
    return Prepared(plan, split.everyone(), initial)


def make_job(
    settings: Settings, classes: tuple[str, ...], clients: tuple[str, ...], image_size: int
) -> Job:
    root = method_root(settings.method)
    return Job(
        run_id="",
        settings=settings,
        classes=classes,
        clients=clients,
        image_size=image_size,
        method_root=root,
        method_code=method_code(settings.method),
    )


def fingerprint(data: ClientData) -> str:
    return digest(
        {split: selection.fingerprint() for split, selection in data.items() if len(selection)}
    )


def plan_job(
    job: Job,
    holdings: dict[str, Holding],
    server: ClientData,
    fingerprints: dict[str, str],
    notes: list[str],
    warnings: Sequence[str] = (),
    stored_size: tuple[int, int] | None = None,
) -> tuple[Plan, Tensors]:
    """The plan, and the shared tensors' first values."""
    settings = job.settings
    require_room(job)
    bench = Workbench(job, torch.device("cpu"), shortcuts=False)
    phases = list(bench.phases.values())
    if settings.server_data and not any(phase.on_server for phase in phases):
        raise InputError(
            f"server-data is for a2xp. The method {settings.method} trains nothing on the server."
        )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(settings.seed, "shared start"))
        bench.method._initialize(bench.model)
        _try_a_batch(bench)
    fingerprints = fingerprints | {
        "classes": digest(job.classes),
        "images of the server": fingerprint(server),
        "weights": weights_fingerprint(bench.method, job),
        "files in method-args": digest(
            [_file_digest(Path(path)) for path in argument_files(settings).values()]
        ),
    }
    plan = Plan(
        first_format=RUN_FORMAT,
        job=job,
        holdings=holdings,
        server=count(server),
        tensors=bench.specs,
        phases=tuple(_plan_phase(bench, phase) for phase in phases),
        fingerprints=fingerprints,
        stored_size=stored_size or (job.image_size, job.image_size),
        # On real sites, `device` is for them: the server need not have what they have.
        device=choose_device(
            "auto" if settings.federation and settings.device != "cpu" else settings.device
        ).type,
        notes=(*notes, *_method_notes(bench)),
        warnings=(*warnings, *_method_warnings(bench)),
    )
    return plan, bench.read(bench.names("shared"))


def argument_files(settings: Settings) -> dict[str, str]:
    return {k: v for k, v in settings.method_args.items() if is_weights_file(v)}


def manifest_digest(tensors: dict[str, TensorSpec]) -> str:
    return digest({name: spec.model_dump() for name, spec in tensors.items()})


def weights_fingerprint(method: Method, job: Job) -> str:
    return digest([_file_digest(weights_file(*source)) for source in method._weight_sources(job)])


def _file_digest(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"the file {path} does not exist.")
    return _stamped_digest(path, file_stamp(path))


@cache
def _stamped_digest(path: Path, stamp: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _try_a_batch(bench: Workbench) -> None:
    job = bench.job
    try:
        with torch.no_grad():
            shape = tuple(
                bench.model.eval()(torch.zeros(1, 3, job.image_size, job.image_size)).shape
            )
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(
            f"{job.settings.model} cannot take images of image-size {job.image_size}: {error}"
        ) from error
    if shape != (1, len(job.classes)):
        raise InputError(
            f"{job.settings.model} gives outputs shaped {shape}, not one score for each class."
        )


def _plan_phase(bench: Workbench, phase: Phase) -> PhasePlan:
    parties = bench.job.clients
    return PhasePlan(
        name=phase.name,
        rounds=phase.rounds,
        on_server=phase.on_server,
        everyone=phase.everyone,
        scheduled=phase.scheduled,
        receives={
            name: tuple(bench.received_by(name, phase)) for name in parties if phase.receives
        },
        sends={name: tuple(bench.sent_by(name, phase)) for name in parties if phase.sends},
    )


def _method_warnings(bench: Workbench) -> list[str]:
    settings = bench.job.settings
    frozen = sum(torch.Size(bench.specs[name].shape).numel() for name in bench.names("frozen"))
    if settings.weights or 2 * frozen <= sum(p.numel() for p in bench.model.parameters()):
        return []
    return [
        f"{settings.method} freezes a network whose weights are random. "
        "Set `weights` for a real result."
    ]


def _method_notes(bench: Workbench) -> list[str]:
    settings = bench.job.settings
    notes = [phase.notice for phase in bench.phases.values() if phase.notice]
    if settings.target and bench.names("private"):
        notes.append(
            f"{settings.method} has no model for an unseen domain, "
            "so the target is left out but not scored."
        )
    return notes
