"""The server's questions to real sites, before round one."""

import time

from flwr.serverapp import Grid

from fl_sim.basics.errors import InputError, RunError, listing
from fl_sim.messages import Survey, Task, read_reports, task_message
from fl_sim.plan import Job
from fl_sim.strategies.rosters import SiteRoster

_LEAST_SECONDS = 600  # a site may have to decode its images and fetch weights


def await_sites(grid: Grid, roster: SiteRoster, timeout: float, required: bool) -> None:
    """A new run needs every site. One that resumes goes on without the absent."""
    deadline, expected = (
        time.monotonic() + timeout,
        {site for site, node in roster.sites.items() if node},
    )
    while absent := sorted(
        expected - {site for _, (site,) in roster.seat(dict.fromkeys(expected, 0), grid)}
    ):
        if time.monotonic() > deadline:
            if not required:
                return
            raise RunError(
                f"these sites did not connect within site-timeout ({timeout:g} s): "
                f"{listing(absent)}.\n"
                "Start `fl-sim site` there, or revoke them with `fl-sim provision`."
            )
        time.sleep(0.5)


def survey_sites(grid: Grid, roster: SiteRoster, kind: str, job: Job) -> dict[str, Survey]:
    resuming = bool(job.run_id)
    await_sites(grid, roster, job.settings.site_timeout, required=not resuming)
    timeout = max(_LEAST_SECONDS, job.settings.round_timeout)
    sites = {node: site for node, (site,) in roster.seat(dict.fromkeys(job.clients, 0), grid)}
    tasks = {
        node: Task.model_validate({"kind": kind, "job": job.portable(), "versions": {site: 0}})
        for node, site in sites.items()
    }
    surveys = {}
    for reply in roster.exchange(
        grid, [task_message(task, None, node, timeout) for node, task in tasks.items()], timeout
    ):
        site = sites.get(reply.metadata.src_node_id, "?")
        if reply.has_error():
            raise RunError(f"site '{site}' failed: {str(reply.error.reason)[:500]}")
        try:
            (report,) = read_reports(reply)
        except (KeyError, ValueError) as error:
            raise RunError(
                f"site '{site}' gave an unreadable answer: {str(error)[:200]}"
            ) from error
        if report.survey is None:
            raise InputError(f"site '{site}' cannot take part: {report.error}")
        surveys[site] = report.survey
    if (silent := sorted(set(roster.sites) - set(surveys))) and not resuming:
        raise RunError(f"these sites did not answer within {timeout:g} s: {listing(silent)}.")
    return surveys
