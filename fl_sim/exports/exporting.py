"""From a run folder, or from a site's own state, to the model that was scored."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from fl_sim.basics.errors import InputError, suggestion
from fl_sim.basics.kits import SiteKit, SiteState
from fl_sim.basics.tensor_files import Tensors, load_tensors
from fl_sim.clients.site_home import SNAPSHOT, localized, site_data
from fl_sim.clients.state import StateStore
from fl_sim.data.selections import ClientData, load_selections
from fl_sim.exports.standalone import Description, ExportedModel
from fl_sim.methods.registry import create_method
from fl_sim.methods.workbench import Workbench
from fl_sim.models.devices import borrowed_process, choose_device
from fl_sim.plan import SERVER, Job, Plan, Turn
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.planning import fingerprint, weights_fingerprint
from fl_sim.runs.splitting import split_data

_ARCHITECTURE_KEYS = {
    "method",
    "method_args",
    "model",
    "model_args",
    "server_data",
    "precision",
    "bit_depth",
}


def export_model(source: Path, client: str | None) -> ExportedModel:
    """`source` is a run folder, a site's state, or the kit that holds that state."""
    for state in (SiteState(source), SiteState(SiteKit(source).default_state)):
        if state.about_file.exists():
            if client not in (None, name := state.read_about()["name"]):
                raise InputError(f"{source} holds the state of '{name}', not of '{client}'.")
            return site_model(state)
    return run_model(RunFolder(source), client)


def finished_plan(folder: RunFolder) -> Plan:
    plan = folder.read_plan()
    if folder.read_summary().get("status") != "completed":
        raise InputError(f"{folder.path} has not finished. Run its command again to resume it.")
    return plan


@contextmanager
def bench_for(job: Job, weights: str) -> Iterator[Workbench]:
    """With the run's threads, so that fine-tuning repeats to the bit. `weights` is their hash."""
    if weights_fingerprint(create_method(job.settings, job.method_root), job) != weights:
        raise InputError(
            f"the weights {job.settings.weights} have changed since the run. Restore them."
        )
    with borrowed_process():
        torch.set_num_threads(job.settings.threads)
        yield Workbench(job, choose_device("cpu" if job.settings.device == "cpu" else "auto"))


def run_model(folder: RunFolder, client: str | None) -> ExportedModel:
    plan = finished_plan(folder)
    checkpoint, shared = folder.read_checkpoint()
    if client is None or (client == plan.settings.target and client not in plan.holdings):
        if plan.names("private"):
            raise InputError(
                f"each client of {plan.settings.method} has its own model: give --client. "
                f"{suggestion('', plan.holdings)}"
            )
        client = SERVER
    elif client not in plan.holdings:
        raise InputError(
            f"{folder.path} has no client '{client}'. {suggestion(client, plan.holdings)}"
        )
    elif plan.settings.federation:
        raise InputError(f"the model of '{client}' is on that site. Run `fl-sim export KIT` there.")
    version = checkpoint.versions.get(client, 0) if plan.names("private") else 0
    private = StateStore(folder.client(client), plan.job.run_id).load(version)
    turn = Turn(round=plan.rounds, phase=plan.phases[-1].name, final=True)
    received = {name: shared[name] for name in plan.phases[-1].receives.get(client, shared)}
    with bench_for(plan.job, plan.fingerprints["weights"]) as bench:
        data = load_selections(folder.split_file)[client]
        if (
            bench.phases[turn.phase].personalize
            and client != SERVER
            and not data["train"].cache.is_whole()
        ):
            data = _decode_again(plan, client)
        return personalized(bench, client, turn, {**received, **private}, data, plan.stored_size)


def _decode_again(plan: Plan, client: str) -> ClientData:
    data = split_data(plan.settings).clients.get(client, {})
    if fingerprint(data) != plan.fingerprints[f"images of {client}"]:
        raise InputError(
            f"{plan.settings.method} fine-tunes on the client's images, "
            f"and {plan.settings.data} has changed."
        )
    return data


def site_model(state: SiteState, run_id: str | None = None) -> ExportedModel:
    snapshots = list(
        state.run(run_id).glob(SNAPSHOT) if run_id else state.path.glob(f"runs/*/{SNAPSHOT}")
    )
    if not snapshots:
        raise InputError(f"{state.path} holds no model yet: no run has evaluated this site.")
    latest = max(snapshots, key=lambda path: path.stat().st_mtime_ns)
    tensors, note = load_tensors(latest)
    name, turn = state.read_about()["name"], Turn.model_validate(note["turn"])
    job = localized(Job.model_validate(note["job"]), state)
    with bench_for(job, note["weights"]) as bench:
        data = site_data(job, name, latest.parent) if bench.phases[turn.phase].personalize else {}
        return personalized(bench, name, turn, tensors, data, note["stored_size"])


def personalized(
    bench: Workbench,
    client: str,
    turn: Turn,
    tensors: Tensors,
    data: ClientData,
    stored_size: tuple[int, int],
) -> ExportedModel:
    bench.load(tensors, tensors)
    bench.personalize(client, turn, data)
    job = bench.job
    about = Description(
        classes=job.classes,
        stored_size=stored_size,
        preprocessing=bench.preprocessor.preprocessing,
        settings=job.portable().settings.model_dump(mode="json", include=_ARCHITECTURE_KEYS),
        client=client,
        clients=job.clients if bench.phases[turn.phase].route else (),
        phase=turn.phase,
    )
    return ExportedModel(about, bench.read(bench.specs), job.method_root)
