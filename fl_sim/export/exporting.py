"""From a run folder, or from a site's own state, to the model that was scored."""

import datetime
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from fl_sim import __version__
from fl_sim.client.state_store import StateStore
from fl_sim.data.selections import ClientData, Selection, count, for_evaluation, load_selections
from fl_sim.export.description import LATER_KEYS, Description, Origin
from fl_sim.export.results import Results, Wanted, doubts_about, images_in_run, in_run
from fl_sim.export.scoring import own_results
from fl_sim.export.standalone import ExportedModel
from fl_sim.io.files import read_json
from fl_sim.io.tensors import Tensors, load_tensors
from fl_sim.methods.registry import create_runner, methods
from fl_sim.models.devices import borrowed_process, choose_device
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import SERVER, Plan, RoundInfo
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.plan.splitting import split_data
from fl_sim.runs.results.evaluation import is_tallied, site_results
from fl_sim.runs.results.summary import sound_summary
from fl_sim.runs.results.warnings import warnings_about
from fl_sim.server.state import State
from fl_sim.settings.fields import keys_where
from fl_sim.site.history import RUN_WARNINGS, SNAPSHOT, choose_run, describe_runs
from fl_sim.site.state import SiteState, site_state_in
from fl_sim.site.storage import localized, require_same_method, site_data
from fl_sim.training.fingerprints import describe_weights, fingerprint, weights_fingerprint
from fl_sim.training.model_runner import ModelRunner
from fl_sim.utils.code_hashes import may_be_same_code
from fl_sim.utils.errors import InputError, suggestion
from fl_sim.utils.terminal import warn

log = logging.getLogger("fl_sim")

_EXPORTED_KEYS = set(keys_where(lambda tags: tags.exported))


def export_model(
    source: Path, client: str | None, run: str | None = None, wanted: Wanted | None = None
) -> ExportedModel:
    """`source` is a run folder, a site's state, or the kit that holds that state."""
    if state := site_state_in(source):
        if client not in (None, name := state.read_info()["name"]):
            raise InputError(f"{source} holds the state of '{name}', not of '{client}'.")
        return site_model(state, run, wanted)
    if (file := source / "comparison.json").is_file():
        compared = read_json(file)
        folder = source / compared["candidates"][compared["winner"]]["folder"]
        raise InputError(f"{source} holds a comparison. Its winner's run is {folder}.")
    if run is not None and not (held := RunFolder(source).read_plan().job.run_id).startswith(run):
        raise InputError(f"{source} holds the run {held}, not {run}. --run is for a site's runs.")
    return run_model(RunFolder(source), client, wanted)


def finished_state(folder: RunFolder) -> tuple[State, tuple[str, ...]]:
    """The run's last state, and the warnings about its result."""
    summary = sound_summary(folder)
    if summary.get("status") == "completed":
        return folder.reported_state(folder.read_state()), tuple(summary["warnings"])
    if not folder.read_metrics():
        raise InputError(
            f"{folder.path} holds no committed round, so run it again. A ServerApp of your own "
            "committed none under release 0.1.0."
        )
    if not folder.read_plan().own_loop:
        raise InputError(f"{folder.path} has not finished. Run its command again to resume it.")
    # A wrapper's loop does not tell a strategy that it has ended early.
    state, failure = folder.read_state(), summary.get("error")
    early = f"this is round {state.round} of the {state.plan.rounds} that were planned"
    early += f", and then the run failed: {failure}" if failure else "."
    return state, (early, *warnings_about(state, folder.read_metrics()))


@contextmanager
def runner_for(job: Job, weights: str) -> Iterator[ModelRunner]:
    """With the run's threads, so that fine-tuning repeats to the bit. `weights` is their hash."""
    if weights_fingerprint(methods.create(job.settings, job.method_root), job) != weights:
        raise InputError(
            f"{describe_weights(job.settings)} have changed since the run. Restore them."
        )
    if not may_be_same_code(job.method_code, methods.code(job.settings, job.method_root)):
        raise InputError(
            f"the method {job.settings.method} has changed since the run. Undo the edit."
        )
    with borrowed_process():
        torch.set_num_threads(job.settings.threads)
        yield create_runner(job, choose_device("cpu" if job.settings.device == "cpu" else "auto"))


def run_model(folder: RunFolder, client: str | None, wanted: Wanted | None = None) -> ExportedModel:
    state, warnings = finished_state(folder)
    plan, checkpoint, shared = state.plan, state.checkpoint, state.shared
    if client is None or (client == plan.settings.target and client not in plan.split_sizes):
        if plan.has_personal_models:
            raise InputError(
                f"each client of {plan.settings.method} has its own model: give --client. "
                f"{suggestion('', plan.split_sizes)}"
            )
        client = SERVER
    elif client not in plan.split_sizes:
        raise InputError(
            f"{folder.path} has no client '{client}'. {suggestion(client, plan.split_sizes)}"
        )
    elif plan.settings.federation:
        raise InputError(f"the model of '{client}' is on that site. Run `fl-sim export KIT` there.")
    version = checkpoint.versions.get(client, 0) if plan.names("private") else 0
    private = StateStore(folder.client(client), plan.job.run_id).load(version)
    round_info, phase = plan.round_info(state.round), plan.phase_at(state.round)[0]
    received = {name: shared[name] for name in phase.receives.get(client, shared)}
    origin = Origin(
        run=plan.job.run_id, round=round_info.round, finished=round_info.final, warnings=warnings
    )
    with runner_for(plan.job, plan.fingerprints["weights"]) as runner:
        data = for_evaluation(load_selections(folder.split_file), client)
        if (
            runner.phases[round_info.phase].personalize
            and (client != SERVER or plan.settings.scope == "pooled")
            and not data["train"].cache.is_whole()
        ):
            data = _decode_again(plan, client)
        was_scored = (
            not runner.phases[round_info.phase].personalize or plan.settings.scope == "pooled"
        )
        is_tuned = runner.phases[round_info.phase].personalize and (client != SERVER or was_scored)
        unit = "" if is_tuned else plan.privacy_unit
        model = personalized(
            runner, client, round_info, {**received, **private}, data, plan.stored_size
        )
        stored = in_run(folder, state, client, was_scored)
        results = _of_model(model, runner, stored, images_in_run(folder, state, client), wanted)
        return with_card(model, origin, results, plan.job, wanted, unit)


def _of_model(
    model: ExportedModel,
    runner: ModelRunner,
    stored: Results,
    images: dict[str, list[Selection]],
    wanted: Wanted | None,
) -> Results:
    if not is_tallied(runner.job):  # its card has no scores
        return stored
    test = own_results(model, runner, images["test"], stored.test)
    if not wanted:
        return replace(stored, test=test)
    validation = own_results(model, runner, images["val"], stored.validation)
    return replace(stored, test=test, validation=validation)


def _decode_again(plan: Plan, client: str) -> ClientData:
    split = split_data(plan.settings)
    used = plan.split_sizes if plan.settings.scope == "pooled" else [client]
    if any(
        fingerprint(split.clients.get(c, {})) != plan.fingerprints[f"images of {c}"] for c in used
    ):
        raise InputError(
            f"{plan.settings.method} fine-tunes on the client's images, "
            f"and {plan.settings.data} has changed."
        )
    return for_evaluation(split.parties(), client)


def site_model(
    state: SiteState, run_id: str | None = None, wanted: Wanted | None = None
) -> ExportedModel:
    run, runs = choose_run(state, run_id)
    folder = state.path / "runs" / run.id
    tensors, note = load_tensors(folder / SNAPSHOT)
    name, round_info = state.read_info()["name"], RoundInfo.model_validate(note["turn"])
    warnings = [shortfall] if (shortfall := run.shortfall(round_info)) else []
    if run_id is None and run is not runs[-1]:
        warnings.append(
            f"the run {run.id} is not the latest: {runs[-1].id} came after it, and has left no "
            "model on this site."
        )
    if run_id is None and (others := [one for one in runs if one.has_model and one is not run]):
        log.info("--run chooses another of this site's runs: %s.", describe_runs(others))
    if not shortfall and (folder / RUN_WARNINGS).exists():
        warnings += [
            f"the server reported that {text}" for text in read_json(folder / RUN_WARNINGS)
        ]
    origin = Origin(
        run=run.id, round=round_info.round, finished=not shortfall, warnings=tuple(warnings)
    )
    job = localized(Job.model_validate(note["job"]), state)
    require_same_method(job, folder)
    with runner_for(job, note["weights"]) as runner:
        data = (
            site_data(job, state.keyring(name), folder)
            if runner.phases[round_info.phase].personalize
            else {}
        )
        account = None if data else state.read_ledger().runs.get(run.id)
        on_sites = job.model_copy(
            update={"settings": job.settings.model_copy(update={"federation": "sites"})}
        )
        unit = account.unit if account else ""
        model = personalized(runner, name, round_info, tensors, data, note["stored_size"])
        own = load_selections(folder / "split.safetensors")[name]
        found = site_results(folder, name, job) if round_info.final else None
        stored = Results(
            count(own), name, found.overall if found else None, found.validation if found else None
        )
        images = {split: [one] for split, one in own.items()}
        results = _of_model(model, runner, stored, images, wanted)
        return with_card(model, origin, results, on_sites, wanted, unit)


def personalized(
    runner: ModelRunner,
    client: str,
    round_info: RoundInfo,
    tensors: Tensors,
    data: ClientData,
    stored_size: tuple[int, int],
) -> ExportedModel:
    runner.weights.load(tensors, tensors)
    runner.personalize(client, round_info, data)
    job, settings = runner.job, runner.job.portable().settings
    about = Description(
        date=datetime.date.today().isoformat(),
        release=__version__,
        model_code=job.model_code,
        method_code=methods.code(job.settings, job.method_root),
        classes=job.classes,
        stored_size=stored_size,
        preprocessing=runner.preprocessor.preprocessing,
        settings=settings.model_dump(mode="json", include=_EXPORTED_KEYS - LATER_KEYS)
        | settings.model_dump(mode="json", include=LATER_KEYS, exclude_defaults=True),
        dicom_decoding=settings.dicom_decoding or "linear",
        client=client,
        clients=job.clients if runner.phases[round_info.phase].route else (),
        # An export needs no `head-init`, and so lacks the phases that it adds.
        phase=list(runner.phases)[-1]
        if runner.phases[round_info.phase].solves
        else round_info.phase,
    )
    return ExportedModel(
        about,
        runner.weights.read(runner.weights.specs) | runner.method.merged_tensors(runner.model),
        job.method_root,
    )


def with_card(
    model: ExportedModel,
    origin: Origin,
    results: Results,
    job: Job,
    wanted: Wanted | None = None,
    unit: str = "",
) -> ExportedModel:
    """Give a model its origin, its scores, any threshold and its warnings."""
    described = results.described(job, wanted, unit)
    doubts = [*results.doubts(job), *doubts_about(described["operating_point"])]
    warnings = (*origin.warnings, *doubts)
    warn(warnings)
    update = dict(origin) | described | {"warnings": warnings}
    model.description = model.description.model_copy(update=update)
    return model
