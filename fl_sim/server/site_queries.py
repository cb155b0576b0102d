"""The server's questions to real sites, before round one."""

import logging
import time
from typing import TYPE_CHECKING

from flwr.app import Message

from fl_sim.protocol.messages import (
    ClientResult,
    SiteInfo,
    instruction_message,
    read_results,
    reason_of,
)
from fl_sim.protocol.plan import Job
from fl_sim.utils.errors import InputError, RunError, listing

if TYPE_CHECKING:
    from fl_sim.server.transports import Sites

log = logging.getLogger("fl_sim")

_LEAST_SECONDS = 600  # a site may have to decode its images and fetch weights


def query_sites(
    transport: "Sites", kind: str, job: Job, only: list[str] | None = None
) -> dict[str, SiteInfo]:
    sites = only or list(job.clients)
    needs_all = not job.run_id or job.settings.uses_secagg or kind == "reserve"
    patience = job.settings.site_timeout
    transport.wait(patience, required=needs_all)
    timeout = max(_LEAST_SECONDS, job.settings.round_timeout)
    site_infos: dict[str, SiteInfo] = {}
    asked, deadline = sites, None
    while asked:
        reports = _ask(transport, kind, job, transport.online(asked), timeout)
        site_infos |= {
            site: report.site_info for site, report in reports.items() if report.site_info
        }
        asked = [site for site, report in reports.items() if report.undecided]
        if asked and deadline is None:
            log.info("waiting for a person to approve the run on %s", listing(asked))
            deadline = time.monotonic() + patience
        elif asked and deadline and time.monotonic() > deadline:
            raise RunError(
                f"the policy of {listing(asked)} asks a person to approve each run, and nobody has "
                f"within site-timeout ({patience:g} s). Repeat this command when they have."
            )
    if (silent := sorted(set(sites) - set(site_infos))) and needs_all:
        raise RunError(f"these sites left, or gave no answer in {timeout:g} s: {listing(silent)}.")
    return site_infos


def _ask(
    transport: "Sites", kind: str, job: Job, sites: list[str], timeout: float
) -> dict[str, ClientResult]:
    names = {transport.nodes[site]: site for site in sites}
    messages = [
        instruction_message(
            transport.instruction(job, kind=kind, versions={site: 0}), None, node, timeout
        )
        for node, site in names.items()
    ]
    replies = {one.metadata.src_node_id: one for one in transport.deliver(messages, timeout)}
    reports = {
        site: _report(site, replies[node]) for node, site in names.items() if node in replies
    }
    if refusals := [
        f"site '{site}' cannot take part: {report.error}"
        for site, report in reports.items()
        if not (report.site_info or report.undecided)
    ]:
        raise InputError("\n".join(refusals))
    return reports


def _report(site: str, reply: Message) -> ClientResult:
    if reply.has_error():
        raise RunError(f"site '{site}' failed: {reason_of(reply)}")
    try:
        (report,) = read_results(reply)
    except (KeyError, ValueError) as error:
        raise RunError(f"site '{site}' gave an unreadable answer: {str(error)[:200]}") from error
    return report
