"""Exporting a real site's own model, from the state that the site keeps."""

import logging
from dataclasses import replace

from fl_sim.data.selections import ClientData, count, load_selections
from fl_sim.export.building import add_card, personalized_model, runner_for
from fl_sim.export.results import ExportRequest, ModelResults
from fl_sim.export.scoring import verified_results
from fl_sim.export.standalone import ExportedModel
from fl_sim.io.files import read_json
from fl_sim.io.tensors import load_tensors
from fl_sim.models.export_format import Origin
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import RoundInfo
from fl_sim.runs.index import remember_run
from fl_sim.runs.results.evaluation import site_results
from fl_sim.site.history import RUN_WARNINGS, SNAPSHOT, choose_run, describe_runs
from fl_sim.site.state import SiteState
from fl_sim.site.storage import localized, require_same_method, site_data

log = logging.getLogger("fl_sim")


def site_model(
    state: SiteState, run_id: str | None = None, request: ExportRequest | None = None
) -> ExportedModel:
    """Export the model of one of a site's runs, by default the latest that left one."""
    request = request or ExportRequest()
    run, runs = choose_run(state, run_id)
    folder = state.path / "runs" / run.id
    site = state.read_info()["name"]
    tensors, metadata = load_tensors(folder / SNAPSHOT)
    round_info = RoundInfo.model_validate(metadata["turn"])

    shortfall = run.shortfall(round_info)
    warnings = [shortfall] if shortfall else []
    if run_id is None:
        if run is not runs[-1]:
            warnings.append(
                f"the run {run.id} is not the latest: {runs[-1].id} came after it, and has left no "
                "model on this site."
            )
        others = [other for other in runs if other.has_model and other is not run]
        if others:
            log.info("--run chooses another of this site's runs: %s.", describe_runs(others))
    if not shortfall and (folder / RUN_WARNINGS).exists():
        reported = read_json(folder / RUN_WARNINGS)
        start = "the server"
        if request.changes:
            start = f"of the run without this {request.changes}, {start}"
        warnings += [f"{start} reported that {text}" for text in reported]
    origin = Origin(
        run=run.id, round=round_info.round, finished=not shortfall, warnings=tuple(warnings)
    )

    job = request.applied_to(localized(Job.model_validate(metadata["job"]), state))
    require_same_method(job, folder)
    with runner_for(job, metadata["weights"]) as runner:
        data: ClientData = {}
        if runner.phases[round_info.phase].personalize:
            data = site_data(job, state, folder)
        # Fine-tuning adds no noise, so the run's guarantee does not cover its result.
        account = None if data else state.read_ledger().runs.get(run.id)
        privacy_unit = job.unit_name(account.unit) if account else ""
        model = personalized_model(runner, site, round_info, tensors, data, metadata["stored_size"])
        splits = load_selections(folder / "split.safetensors")[site]
        stored = ModelResults(count(splits), site)
        evaluation = site_results(folder, site, job) if round_info.final else None
        if evaluation:
            stored = replace(stored, test=evaluation.overall, validation=evaluation.validation)
        images = {split: [selection] for split, selection in splits.items()}
        results = verified_results(model, runner, stored, images, bool(request.changes))
        add_card(model, origin, results, _as_on_sites(job), request, privacy_unit)
    remember_run(run.id, state.path)
    return model


def _as_on_sites(job: Job) -> Job:
    """Mark the job as one of real sites, so that its card does not speak of a simulation."""
    settings = job.settings.model_copy(update={"federation": "sites"})
    return job.model_copy(update={"settings": settings})
