"""A real site's report of its own results, which the server cannot see."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from fl_sim.data.cohort import CohortCounter
from fl_sim.data.selections import load_selections, whole
from fl_sim.io.tensors import load_tensors
from fl_sim.metrics.results import EvaluationResults
from fl_sim.metrics.state import Predictions
from fl_sim.protocol.job import Job, counting_notes
from fl_sim.protocol.plan import RoundInfo
from fl_sim.reports.cohort_report import cohort_table
from fl_sim.reports.page import Link, write_page
from fl_sim.reports.predictions import write_run_cases
from fl_sim.reports.sent_report import SENT_PAGE, write_sent_report
from fl_sim.runs.results.evaluation import site_results
from fl_sim.site.history import SNAPSHOT, choose_run
from fl_sim.site.state import SiteState
from fl_sim.utils.errors import InputError, MachineError

log = logging.getLogger("fl_sim")


def write_site_pages(state: SiteState, run_id: str | None) -> Path:
    """Write the page of what has left the site, and a run's report. Return the one to open."""
    sent = write_sent_report(state)
    log.info("what has left this site, for its privacy officer: %s", sent)
    try:
        job, results = _results(state, run_id)
    except InputError as error:
        if run_id is not None:
            raise
        log.warning("there is no report of a run: %s", error)
        return sent
    return _write_run_page(state, job, results)


def _write_run_page(state: SiteState, job: Job, results: EvaluationResults) -> Path:
    folder, name = state.run(job.run_id), state.read_info()["name"]
    report = results.overall.task.report(results, name)
    report.write_numbers(folder)
    lead = [f"This site's own test images, under its model of the run {job.run_id}."]
    lead += [*counting_notes(job.examples), *_write_cases(folder, results)]
    lead.append(Link(f"{SENT_PAGE}: what has left this site", f"../../{SENT_PAGE}"))
    parts = [*report.lead_parts(), *report.parts()]
    with suppress(InputError, MachineError):  # the decoded images may be gone
        images = whole(load_selections(folder / "split.safetensors")[name])
        parts.append(cohort_table({name: CohortCounter(images, job.classes).counts()}))
    title = f"{job.settings.method} on {name}"
    write_page(folder / "report.html", title, lead, parts, results.warnings(), report.summary())
    return folder / "report.html"


def write_cases_on_finishing(state: SiteState, entry: dict[str, Any]) -> None:
    """Write the site's predictions and mistakes, if this entry of its log ends a run.

    It draws no plot, since another thread of the host program may be drawing.
    """
    if entry["kind"] == "finish" and (state.run(entry["run"]) / SNAPSHOT).exists():
        try:
            _write_cases(state.run(entry["run"]), _results(state, entry["run"])[1])
        except (InputError, MachineError) as error:  # the site must go on serving
            log.warning("no predictions.csv was written: %s", error)
        else:
            log.info("this site's predictions and mistakes are in %s", state.run(entry["run"]))


def _results(state: SiteState, run_id: str | None) -> tuple[Job, EvaluationResults]:
    run = choose_run(state, run_id)[0]
    metadata = load_tensors(state.run(run.id) / SNAPSHOT)[1]
    shortfall = run.shortfall(RoundInfo.model_validate(metadata["turn"]))
    if shortfall:
        raise InputError(shortfall)
    job = Job.model_validate(metadata["job"])
    results = site_results(state.run(run.id), state.read_info()["name"], job)
    if not results:
        raise InputError(f"{state.run(run.id)} holds no results on test images.")
    return job, results


def _write_cases(folder: Path, results: EvaluationResults) -> list[str]:
    predictions = {
        name: own for name, own in results.clients.items() if isinstance(own, Predictions)
    }
    return write_run_cases(folder / "split.safetensors", results.classes, predictions)
