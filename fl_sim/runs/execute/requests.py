"""The requests that the launcher sends to the server, on any engine."""

from pathlib import Path

from flwr.serverapp import Grid

from fl_sim.engines.base import Json, OnEvent
from fl_sim.io.tensors import load_transient, save_transient
from fl_sim.protocol.job import Job
from fl_sim.protocol.queries import Query
from fl_sim.runs.execute.round_loop import run_rounds
from fl_sim.runs.folder import RunFolder
from fl_sim.server.site_queries import fetch_model, put_query, query_sites
from fl_sim.server.transports import SiteTransport, WorkerTransport, warm_workers


def handle_request(grid: Grid, request: Json, on_commit: OnEvent) -> object:
    """Warm the workers, query the sites, or run a folder's rounds, as the request says.

    The clients are real sites if the request has their nodes, and otherwise simulated.
    """
    if "warm" in request:
        warm_workers(grid)
        return None
    if "model of" in request:
        job, query = Job.model_validate(request["job"]), Query(run=request["model of"])
        save_transient(Path(request["tensors"]), fetch_model(_sites(grid, request), job, query))
        return None
    if "survey" in request:
        job = Job.model_validate(request["job"])
        if "query" in request:
            query, tensors = (
                Query.model_validate(request["query"]),
                load_transient(Path(request["tensors"])),
            )
            site_infos = put_query(_sites(grid, request), request["survey"], job, query, tensors)
        else:
            site_infos = query_sites(_sites(grid, request), request["survey"], job)
        return {site: site_info.model_dump(mode="json") for site, site_info in site_infos.items()}
    folder = RunFolder(Path(request["run"]))
    transport = _sites(grid, request) if "nodes" in request else WorkerTransport(grid, folder)
    run_rounds(folder, transport, on_commit)
    return None


def _sites(grid: Grid, request: Json) -> SiteTransport:
    from fl_sim.site.flower_runtime import tune_pulls

    tune_pulls()
    return SiteTransport(
        grid, request["nodes"], launch=request["launch"], wake_file=Path(request["bell"])
    )
