"""An engine that runs the ServerApp through Flower's own command line."""

from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import tomli_w

import fl_sim
from fl_sim.engines.base import Engine, Json, OnEvent
from fl_sim.engines.channel import ServerAppChannel
from fl_sim.engines.processes import SupervisedProcess
from fl_sim.io.files import write_text

CONNECTION = "fl-sim"

# Flower puts the app bundle first on each process's path, so it only imports what is installed.
_SHIM = """\
from fl_sim.client_app import app as client
from fl_sim.server_app import app as server

__all__ = ["client", "server"]
"""


def write_connection(processes: SupervisedProcess, connection: dict[str, Any]) -> None:
    """Write the Flower configuration that names a SuperLink as CONNECTION."""
    config = {"superlink": {"default": CONNECTION, CONNECTION: connection}}
    write_text(processes.home / "flwr" / "config.toml", tomli_w.dumps(config))


class FlowerEngine(Engine):
    """Submits one ServerApp with `flwr run`, and then sends it requests over a socket."""

    def __init__(self) -> None:
        self._processes = SupervisedProcess()
        self._channel = ServerAppChannel(self._processes.home / "link")
        self._warming: Future[None] | None = None
        self._is_closing = False

    @abstractmethod
    def _connect(self) -> list[str]:
        """Configure a SuperLink as CONNECTION, and return any further flags for `flwr run`."""

    def _submit(self, words: list[str]) -> None:
        self._processes.call(["flwr", *words])

    def warm_up(self) -> None:
        """Start everything in the background, and have the workers import PyTorch."""
        pool = ThreadPoolExecutor(1, "fl-sim engine")
        self._warming = pool.submit(self._ask, {"warm": True}, lambda _: None)
        pool.shutdown(wait=False)

    def ask(self, request: Json, on_event: OnEvent) -> Any:
        if self._warming:
            self._warming.result()
        return self._ask(request, on_event)

    def _ask(self, request: Json, on_event: OnEvent) -> Any:
        if not self._channel.is_connected():
            self._start()
        return self._channel.ask(request, on_event, self._while_waiting)

    def close(self) -> None:
        self._is_closing = True
        if self._warming:
            wait([self._warming])
        self._channel.close()
        self._processes.close()

    def log_text(self) -> str:
        return self._processes.log_text()

    def _while_waiting(self) -> None:
        """Raise to abandon a wait. This is called a few times a second."""
        if self._is_closing:
            raise CancelledError

    def _wait_until(self, is_ready: Callable[[], bool], what: str) -> None:
        def checked() -> bool:
            self._while_waiting()
            return is_ready()

        self._processes.wait_until(checked, what)

    def _start(self) -> None:
        flags = self._connect()
        bundle = self._write_bundle()
        self._submit(["run", str(bundle), CONNECTION, *flags])
        self._wait_until(self._channel.is_connected, "Flower's ServerApp")

    def _write_bundle(self) -> Path:
        bundle = self._processes.home / "app"
        application = {
            "publisher": "fl-sim",
            "components": {"serverapp": "fl_sim_shim:server", "clientapp": "fl_sim_shim:client"},
            "config": {"link": str(self._channel.address)},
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
        return bundle
