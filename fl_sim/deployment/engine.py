"""The engine for real sites, which uses the SuperLink of `fl-sim serve` on this machine."""

import logging
import time
from pathlib import Path
from typing import Any

from fl_sim.deployment.kits import ServerKit
from fl_sim.deployment.launches import Launch
from fl_sim.engines.base import Json, OnEvent
from fl_sim.engines.flower import FlowerEngine, write_connection
from fl_sim.utils.errors import RunError

log = logging.getLogger("fl_sim")


class SitesEngine(FlowerEngine):
    def __init__(self, kit: ServerKit, timeout: float) -> None:
        super().__init__()
        self.kit, self._timeout = kit, timeout
        self._launch = Launch.begin(kit)

    def ask(self, request: Json, on_event: OnEvent) -> Any:
        """Add the launch and the node ids of the request's `sites`, and send the request."""
        if "run" in request:
            self._launch.record_run(Path(request["run"]), request["id"])
        launch_fields = {"launch": self._launch.name, "bell": str(self.kit.bell_file)}
        nodes = self._nodes(request["sites"])
        return super().ask(request | launch_fields | {"nodes": nodes}, on_event)

    def close(self) -> None:
        super().close()
        self._channel.await_end()  # it is the child of `fl-sim serve`, and not of this launcher
        self._launch.end()

    def _while_waiting(self) -> None:
        self._launch.raise_if_stopped()

    def _connect(self) -> list[str]:
        connection = {
            "address": f"127.0.0.1:{self._serving()['port']}",
            "root-certificates": str(self.kit.authority_file),
        }
        write_connection(self._processes, connection)
        return []

    def _nodes(self, sites: tuple[str, ...]) -> dict[str, int]:
        """Return each site's node id. A site revoked during a run gets 0, which is never online."""
        nodes = self._serving()["nodes"]
        return {site: nodes.get(site, 0) for site in sites}

    def _serving(self) -> dict[str, Any]:
        """Wait until a server has registered all the kit's sites, and return its serving.json."""
        deadline = time.monotonic() + self._timeout
        has_logged = False
        while True:
            self._launch.raise_if_stopped()
            serving = self.kit.serving()
            if serving and sorted(serving["nodes"]) == self.kit.sites():
                return serving
            if time.monotonic() > deadline:
                raise RunError(
                    f"no server is running for {self.kit.path}. "
                    "Start `fl-sim serve` on this machine."
                )
            if not has_logged:
                log.info("waiting for `fl-sim serve %s`", self.kit.path)
            has_logged = True
            time.sleep(0.5)
