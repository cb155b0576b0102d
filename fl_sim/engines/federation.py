"""Real sites, through the SuperLink that `fl-sim serve` keeps on this machine."""

import logging
import time
from contextlib import suppress
from typing import Any

import psutil

from fl_sim.basics.errors import EngineError, InputError, MachineError, RunError
from fl_sim.basics.files import read_json
from fl_sim.basics.kits import ServerKit
from fl_sim.engines.flower import FlowerEngine, write_connection
from fl_sim.engines.processes import is_listening
from fl_sim.messages import Survey
from fl_sim.plan import Job
from fl_sim.runs.folder import RunFolder

log = logging.getLogger("fl_sim")


class FederationEngine(FlowerEngine):
    def __init__(self, kit: ServerKit, timeout: float) -> None:
        super().__init__()
        self._kit, self._timeout = kit, timeout

    def survey(self, kind: str, job: Job) -> dict[str, Survey]:
        """Wait for each of the job's sites, and put one question to all."""
        request = {
            "survey": kind,
            "job": job.model_dump(mode="json"),
            "nodes": self._nodes(job.clients),
        }
        return {site: Survey.model_validate(answer) for site, answer in self.ask(request).items()}

    def close(self) -> None:
        # The ServerApp is the server's child, so stopping this launcher's own would not reach it.
        with suppress(EngineError, MachineError, psutil.Error):
            if self._started and (server_app := self._mailbox.server()):
                self._mailbox.close()
                if psutil.wait_procs([server_app], timeout=2)[1]:
                    server_app.kill()
        super().close()

    def _run_request(self, folder: RunFolder) -> dict[str, Any]:
        return {"run": str(folder.path), "nodes": self._nodes(folder.read_plan().job.clients)}

    def _connect(self) -> list[str]:
        connection = {
            "address": f"127.0.0.1:{self._serving()['port']}",
            "root-certificates": str(self._kit.authority_file),
        }
        write_connection(self._processes, connection)
        return []

    def _nodes(self, sites: tuple[str, ...]) -> dict[str, int]:
        """A site that was revoked during a run has the node 0, which is never online."""
        nodes = self._serving()["nodes"]
        return {site: nodes.get(site, 0) for site in sites}

    def _serving(self) -> dict[str, Any]:
        deadline, told = time.monotonic() + self._timeout, False
        while True:
            with suppress(InputError):  # no server has written the file yet
                serving: dict[str, Any] = read_json(self._kit.serving_file)
                if (
                    psutil.pid_exists(serving["pid"])
                    and is_listening(serving["port"])
                    and sorted(serving["nodes"]) == self._kit.sites()
                ):
                    return serving
            if time.monotonic() > deadline:
                raise RunError(
                    f"no server is running for {self._kit.path}. "
                    "Start `fl-sim serve` on this machine."
                )
            if not told:
                log.info("waiting for `fl-sim serve %s`", self._kit.path)
            told = True
            time.sleep(0.5)
