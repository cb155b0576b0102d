"""Keeps one resident worker alive for a site, and replaces it between the operator's commands."""

import logging
import sys

from fl_sim.engines.processes import Supervised
from fl_sim.site.ipc import IpcDirectory
from fl_sim.utils.errors import RunError

log = logging.getLogger("fl_sim")

_MOST_FALSE_STARTS = 3


class Worker:
    def __init__(self, ipc: IpcDirectory) -> None:
        self._desk, self._false_starts = ipc, 0
        self._log = ipc.state.path / "worker.log"
        self._start()

    def keep_alive(self) -> None:
        if not self._process.has_exited():
            return
        self._false_starts = 0 if self._desk.get("ready") else self._false_starts + 1
        if self._false_starts == _MOST_FALSE_STARTS:
            raise RunError(
                f"the site's worker cannot start. Its log ends:\n{self._process.log_text()[-1500:]}"
            )
        if not self._desk.get("retire"):
            log.warning("the worker died, and is being restarted. See %s.", self._log)
        self.replace()

    def retire(self) -> None:
        """Once it is idle. Only the end of a process gives all of a GPU's memory back."""
        self._desk.put("retire", "yes")

    def replace(self) -> None:
        self.close()
        self._start()

    def close(self) -> None:
        self._process.close()

    def _start(self) -> None:
        self._desk.drop("retire", "ready")
        self._process = Supervised()
        command = [sys.executable, "-P", "-m", "fl_sim.site.worker_process"]
        self._process.start([*command, str(self._desk.state.path)], log=self._log)
