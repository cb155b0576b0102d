"""An engine that runs the ServerApp through Flower's own command line."""

from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any

import tomli_w

import fl_sim
from fl_sim.engines.base import Engine, Json, OnEvent
from fl_sim.engines.link import Link
from fl_sim.engines.processes import Supervised
from fl_sim.io.files import write_text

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
        self._link = Link(self._processes.home / "link")
        self._warming: Future[None] | None = None
        self._is_closing = False

    @abstractmethod
    def _connect(self) -> list[str]:
        """Reach a SuperLink under the name CONNECTION, and return further flags for `flwr run`."""

    def _submit(self, words: list[str]) -> None:
        self._processes.call(["flwr", *words])

    def warm_up(self) -> None:
        """In the background: start everything, and have the workers load PyTorch."""
        pool = ThreadPoolExecutor(1, "fl-sim engine")
        self._warming = pool.submit(self._ask, {"warm": True}, lambda _: None)
        pool.shutdown(wait=False)

    def ask(self, request: Json, on_event: OnEvent) -> Any:
        if self._warming:
            self._warming.result()
        return self._ask(request, on_event)

    def _ask(self, request: Json, on_event: OnEvent) -> Any:
        if not self._link.is_connected():
            self._start()
        return self._link.ask(request, on_event, self._while_waiting)

    def close(self) -> None:
        self._is_closing = True
        wait(filter(None, [self._warming]))
        self._link.close()
        self._processes.close()

    def log_text(self) -> str:
        return self._processes.log_text()

    def _while_waiting(self) -> None:
        """Called a few times a second. It may raise."""
        if self._is_closing:
            raise CancelledError

    def _wait_until(self, is_ready: Callable[[], bool], what: str) -> None:
        def checked() -> bool:
            self._while_waiting()
            return is_ready()

        self._processes.wait_until(checked, what)

    def _start(self) -> None:
        flags = self._connect()
        bundle = self._processes.home / "app"
        application = {
            "publisher": "fl-sim",
            "components": {"serverapp": "fl_sim_shim:server", "clientapp": "fl_sim_shim:client"},
            "config": {"link": str(self._link.address)},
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
        self._submit(["run", str(bundle), CONNECTION, *flags])
        self._wait_until(self._link.is_connected, "Flower's ServerApp")
