"""What the launcher can ask of the server, on whichever engine that runs."""

from pathlib import Path

from flwr.serverapp import Grid

from fl_sim.engines.base import Json, OnEvent
from fl_sim.protocol.plan import Job
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.rounds import play_out
from fl_sim.server.surveys import survey_sites
from fl_sim.server.transports import Sites, Workers


def answer(grid: Grid, request: Json, on_commit: OnEvent) -> object:
    """The transport is chosen here, once: real sites if the request has their nodes."""
    if "survey" in request:
        job = Job.model_validate(request["job"])
        surveys = survey_sites(Sites(grid, request["nodes"]), request["survey"], job)
        return {site: survey.model_dump(mode="json") for site, survey in surveys.items()}
    folder = RunFolder(Path(request["run"]))
    transport = Sites(grid, request["nodes"]) if "nodes" in request else Workers(grid, folder)
    play_out(folder, transport, on_commit)
    return None
