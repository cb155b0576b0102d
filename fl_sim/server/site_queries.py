"""The server's questions to real sites, before round one or outside any run."""

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from flwr.app import Message

from fl_sim.io.tensors import Tensors
from fl_sim.protocol.job import Job
from fl_sim.protocol.messages import (
    ClientResult,
    SiteInfo,
    read_results,
    read_upload,
    reason_of,
)
from fl_sim.protocol.queries import QUERY_KINDS, Query
from fl_sim.utils.errors import InputError, RunError, listing

if TYPE_CHECKING:
    from fl_sim.server.transports import SiteTransport

log = logging.getLogger("fl_sim")

_MIN_TIMEOUT_SECONDS = 600  # a site may have to decode its images and fetch weights


def put_query(
    transport: "SiteTransport", kind: str, job: Job, query: Query, tensors: Tensors
) -> dict[str, SiteInfo]:
    """Put a query that belongs to no run, once every site has agreed to answer it."""
    query_sites(transport, kind, job, query=query.model_copy(update={"is_dry_run": True}))
    return query_sites(transport, kind, job, query=query, tensors=tensors)


def fetch_model(transport: "SiteTransport", job: Job, query: Query) -> Tensors:
    """Get the weights of its own model from the job's one site, once that has agreed."""
    (site,) = job.clients
    query_sites(transport, "model", job, query=query.model_copy(update={"is_dry_run": True}))
    timeout = max(_MIN_TIMEOUT_SECONDS, job.settings.round_timeout)
    for reply in transport.deliver(
        [transport.query_message(job, "model", site, timeout, query)], timeout
    ):
        error = _read_result(site, reply).error
        if error:
            raise InputError(f"site '{site}' cannot send its model: {error}")
        try:
            return transport.wire.unpack(read_upload(reply, site))
        except ValueError as cause:
            raise RunError(f"site '{site}' gave an unreadable answer: {cause}") from cause
    raise RunError(f"site '{site}' left, or gave no answer in {timeout:g} s.")


def query_sites(
    transport: "SiteTransport",
    kind: str,
    job: Job,
    only: list[str] | None = None,
    query: Query | None = None,
    tensors: Tensors | None = None,
) -> dict[str, SiteInfo]:
    """Put one query to the job's sites, and repeat it while a person has yet to approve the run."""
    sites = only or list(job.clients)
    needs_all = not job.run_id or job.settings.uses_secagg or kind in ("reserve", *QUERY_KINDS)
    site_timeout = job.settings.site_timeout
    transport.wait(site_timeout, required=needs_all)
    timeout = max(_MIN_TIMEOUT_SECONDS, job.settings.round_timeout)

    arrays = transport.wire.pack(tensors) if tensors else None

    def message_to(site: str) -> Message:
        return transport.query_message(job, kind, site, timeout, query, arrays)

    site_infos: dict[str, SiteInfo] = {}
    pending = sites
    deadline = None
    while True:
        results = _ask(transport, message_to, transport.online(pending), timeout)
        for site, result in results.items():
            if result.site_info:
                site_infos[site] = result.site_info
        pending = [site for site, result in results.items() if result.undecided]
        if not pending:
            break
        if deadline is None:
            log.info("waiting for a person to approve the run on %s", listing(pending))
            deadline = time.monotonic() + site_timeout
        elif time.monotonic() > deadline:
            raise RunError(
                f"the policy of {listing(pending)} asks a person to approve each run, and nobody "
                f"has within site-timeout ({site_timeout:g} s). Repeat this command when they have."
            )

    silent = sorted(set(sites) - set(site_infos))
    if silent and needs_all:
        raise RunError(f"these sites left, or gave no answer in {timeout:g} s: {listing(silent)}.")
    return site_infos


def _ask(
    transport: "SiteTransport",
    message_to: Callable[[str], Message],
    sites: list[str],
    timeout: float,
) -> dict[str, ClientResult]:
    """Ask each site once. If any refuses, raise an error that gives every refusal."""
    messages = [message_to(site) for site in sites]
    replies = {reply.metadata.src_node_id: reply for reply in transport.deliver(messages, timeout)}
    results = {}
    for site in sites:
        node = transport.nodes[site]
        if node in replies:
            results[site] = _read_result(site, replies[node])
    refusals = [
        f"site '{site}' cannot take part: {result.error}"
        for site, result in results.items()
        if not (result.site_info or result.undecided)
    ]
    if refusals:
        raise InputError("\n".join(refusals))
    return results


def _read_result(site: str, reply: Message) -> ClientResult:
    if reply.has_error():
        raise RunError(f"site '{site}' failed: {reason_of(reply)}")
    try:
        (result,) = read_results(reply)
    except (KeyError, ValueError) as error:
        raise RunError(f"site '{site}' gave an unreadable answer: {str(error)[:200]}") from error
    return result
