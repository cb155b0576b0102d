"""The Flower ServerApp, for `flwr run` and for the launcher."""

import logging
import sys
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fl_sim.engines import channel
from fl_sim.runs.execute.requests import handle_request
from fl_sim.runs.execute.round_loop import run_rounds
from fl_sim.server.transports import WorkerTransport
from fl_sim.settings.layers import normalize
from fl_sim.utils.errors import EngineError, InputError, RunError
from fl_sim.utils.terminal import show_log

__all__ = ["app"]

app = ServerApp()


@app.main()
def _main(grid: Grid, context: Context) -> None:
    config = context.run_config
    show_log(sys.stdout)
    if "link" in config:
        channel.serve(str(config["link"]), partial(handle_request, grid))
        return
    try:
        _run_from_config(grid, {key: value for key, value in config.items() if value != ""})
    except (InputError, RunError) as error:
        advice = "\nThe same command resumes." if isinstance(error, EngineError) else ""
        logging.getLogger("fl_sim").error("%s%s", error, advice)
        raise  # so that `flwr ls` shows the run as failed


def _run_from_config(grid: Grid, given: dict[str, Any]) -> None:
    """Plan, run and report, since under plain `flwr run` there is no launcher to do so."""
    from fl_sim.reports.run_report import write_run_outputs
    from fl_sim.runs.execute.lifecycle import execute_run
    from fl_sim.runs.plan.on_grid import plan_on_grid
    from fl_sim.runs.results.printing import describe_result

    prepared, sites = plan_on_grid(grid, normalize(given, Path.cwd()))
    summary = execute_run(
        prepared,
        lambda folder, progress: run_rounds(
            folder, sites or WorkerTransport(grid, folder), progress.show
        ),
        write_run_outputs,
    )
    print(describe_result(summary, prepared.plan.settings))
