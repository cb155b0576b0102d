"""Planning inside a ServerApp, whose nodes are real sites or else a simulation's workers."""

from pathlib import Path

from flwr.serverapp import Grid

from fl_sim.protocol.job import Job
from fl_sim.protocol.messages import SiteInfo
from fl_sim.protocol.wires import Wire
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.plan.defaults import resolve
from fl_sim.runs.plan.on_sites import plan_on_sites
from fl_sim.runs.plan.planning import Prepared, plan_simulation
from fl_sim.server.site_queries import query_sites
from fl_sim.server.stock_nodes import StockNodeTransport
from fl_sim.settings.fields import RawSettings, validate

_FEDERATION = "(Flower's SuperNodes)"


def plan_on_grid(
    grid: Grid, given: RawSettings, wire: Wire | None = None
) -> tuple[Prepared, StockNodeTransport | None]:
    """Plan on the grid's real sites, or plan a simulation if it has none.

    With real sites, `clients` is the number to wait for, and their nodes are also returned.
    """
    settings = validate(given)
    nodes = StockNodeTransport(grid, wire)
    resumes = settings.out and RunFolder(Path(settings.out)).resumable_plan()
    expected = settings.clients if "clients" in given and not resumes else None
    sites = nodes.gather(expected, settings.site_timeout)
    if not sites:
        return plan_simulation(resolve(settings)), None
    rest = {key: value for key, value in given.items() if key != "clients"}
    settings = resolve(validate(rest | {"federation": _FEDERATION}))

    def ask(kind: str, job: Job) -> dict[str, SiteInfo]:
        nodes.expect(job.clients)
        return query_sites(nodes, kind, job)

    return plan_on_sites(settings, sites, ask), nodes
