"""The Flower ServerApp, for `flwr run` and for the launcher."""

import logging
import sys
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fl_sim.basics.errors import EngineError, InputError, RunError
from fl_sim.basics.terminal import describe_result, show_log
from fl_sim.config import normalize
from fl_sim.engines.mailbox import Mailbox
from fl_sim.plan import Job
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.rounds import play_out
from fl_sim.server.surveys import survey_sites
from fl_sim.server.transports import Sites, Workers

__all__ = ["app"]

app = ServerApp()


@app.main()
def _main(grid: Grid, context: Context) -> None:
    config = context.run_config
    show_log(sys.stdout)
    if "mailbox" in config:
        Mailbox(Path(str(config["mailbox"]))).serve(
            lambda request: _answer(grid, request), int(config["launcher"])
        )
        return
    try:
        _run_from_config(grid, {key: value for key, value in config.items() if value != ""})
    except (InputError, RunError) as error:
        advice = "\nThe same command resumes." if isinstance(error, EngineError) else ""
        logging.getLogger("fl_sim").error("%s%s", error, advice)
        raise  # so that `flwr ls` shows the run as failed


def _answer(grid: Grid, request: dict[str, Any]) -> object:
    if "survey" in request:
        job = Job.model_validate(request["job"])
        surveys = survey_sites(Sites(grid, request["nodes"]), request["survey"], job)
        return {site: survey.model_dump(mode="json") for site, survey in surveys.items()}
    folder = RunFolder(Path(request["run"]))
    nodes = request.get("nodes")
    play_out(folder, Sites(grid, nodes) if nodes else Workers(grid, folder.path, folder.exchange))
    return None


def _run_from_config(grid: Grid, given: dict[str, Any]) -> None:
    """Under plain `flwr run` there is no launcher, so the ServerApp plans and reports too."""
    from fl_sim.experiments.runner import conduct
    from fl_sim.runs.planning import plan_simulation

    prepared = plan_simulation(normalize(given, Path.cwd()))
    summary = conduct(
        prepared,
        lambda folder, progress: play_out(
            folder, Workers(grid, folder.path, folder.exchange), progress.show
        ),
    )
    print(describe_result(summary, prepared.plan.settings.out))
