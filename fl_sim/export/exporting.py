"""`fl-sim export`, which takes a model from a run folder or from a real site's state."""

from pathlib import Path

from fl_sim.export.from_run import run_model
from fl_sim.export.from_site import site_model
from fl_sim.export.results import ExportRequest
from fl_sim.export.standalone import ExportedModel
from fl_sim.io.files import read_json
from fl_sim.runs.folder import RunFolder
from fl_sim.site.state import site_state_in
from fl_sim.utils.errors import InputError


def export_model(
    source: Path,
    client: str | None,
    run: str | None,
    request: ExportRequest,
) -> ExportedModel:
    """Export a model from a run folder, a site's state, or the kit that holds that state."""
    site_state = site_state_in(source)
    if site_state:
        site = site_state.read_info()["name"]
        if client not in (None, site):
            raise InputError(f"{source} holds the state of '{site}', not of '{client}'.")
        return site_model(site_state, run, request)
    if (source / "comparison.json").is_file():
        comparison = read_json(source / "comparison.json")
        winner = source / comparison["candidates"][comparison["winner"]]["folder"]
        raise InputError(f"{source} holds a comparison. Its winner's run is {winner}.")
    folder = RunFolder(source)
    if run is not None:
        run_id = folder.read_plan().job.run_id
        if not run_id.startswith(run):
            raise InputError(
                f"{source} holds the run {run_id}, not {run}. --run is for a site's runs."
            )
    return run_model(folder, client, request)
