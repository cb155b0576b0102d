"""The server's questions to real sites, before round one."""

from fl_sim.basics.errors import InputError, RunError, listing
from fl_sim.protocol.messages import Survey, read_reports, task_message
from fl_sim.protocol.plan import Job
from fl_sim.server.transports import Sites

_LEAST_SECONDS = 600  # a site may have to decode its images and fetch weights


def survey_sites(transport: Sites, kind: str, job: Job) -> dict[str, Survey]:
    resuming = bool(job.run_id)
    transport.wait(job.settings.site_timeout, required=not resuming)
    timeout = max(_LEAST_SECONDS, job.settings.round_timeout)
    sites = {transport.nodes[site]: site for site in transport.online(job.clients)}
    messages = [
        task_message(transport.task(job, kind=kind, versions={site: 0}), None, node, timeout)
        for node, site in sites.items()
    ]
    surveys = {}
    for reply in transport.deliver(messages, timeout):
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
    if (silent := sorted(set(transport.nodes) - set(surveys))) and not resuming:
        raise RunError(f"these sites did not answer within {timeout:g} s: {listing(silent)}.")
    return surveys
