"""An engine that runs the ServerApp through Flower's own command line."""

import os
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import tomli_w

import fl_sim
from fl_sim.basics.errors import MachineError, RunError
from fl_sim.basics.files import write_text
from fl_sim.engines.base import Engine
from fl_sim.engines.mailbox import Mailbox
from fl_sim.engines.processes import Supervised
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.progress import Progress

CONNECTION = "fl-sim"

# The bundle goes first on each process's path, so it only points to what is installed.
_SHIM = """\
from fl_sim.client_app import app as client
from fl_sim.server_app import app as server

__all__ = ["client", "server"]
"""


def write_connection(processes: Supervised, connection: dict[str, Any]) -> None:
    config = {"superlink": {"default": CONNECTION, CONNECTION: connection}}
    write_text(processes.home / "flwr" / "config.toml", tomli_w.dumps(config))


class FlowerEngine(Engine):
    def __init__(self) -> None:
        self._processes = Supervised()
        self._mailbox = Mailbox(self._processes.home / "mailbox")
        self._started = False

    @abstractmethod
    def _connect(self) -> list[str]:
        """Reach a SuperLink under the name CONNECTION, and return further flags for `flwr run`."""

    def ask(self, request: dict[str, Any], while_waiting: Callable[[], None] = lambda: None) -> Any:
        if not self._started:
            self._start()
            self._started = True
        return self._mailbox.ask(request, while_waiting)

    def run(self, folder: RunFolder, progress: Progress) -> None:
        size = -1

        def show_progress() -> None:
            nonlocal size
            if folder.metrics_file.exists() and size != (
                size := folder.metrics_file.stat().st_size
            ):
                for record in folder.read_metrics()[progress.committed :]:
                    progress.show(record)

        try:
            self.ask(self._run_request(folder), show_progress)
        except RunError:
            with suppress(MachineError):
                if text := self._processes.log_text():
                    write_text(folder.path / "engine.log", text)
            raise
        show_progress()

    def close(self) -> None:
        self._processes.close()

    def _run_request(self, folder: RunFolder) -> dict[str, Any]:
        return {"run": str(folder.path)}

    def _start(self) -> None:
        flags = self._connect()
        bundle = self._processes.home / "app"
        application = {
            "publisher": "fl-sim",
            "components": {"serverapp": "fl_sim_shim:server", "clientapp": "fl_sim_shim:client"},
            "config": {"mailbox": str(self._mailbox.folder), "launcher": os.getpid()},
        }
        project = {
            "name": "fl-sim-shim",
            "version": fl_sim.__version__,
            "description": "",
            "license": "",
        }
        write_text(
            bundle / "pyproject.toml",
            tomli_w.dumps({"project": project, "tool": {"flwr": {"app": application}}}),
        )
        write_text(bundle / "fl_sim_shim.py", _SHIM)
        self._processes.call(["flwr", "run", str(bundle), CONNECTION, *flags])
        self._processes.wait_until(lambda: self._mailbox.server() is not None, "Flower's ServerApp")
