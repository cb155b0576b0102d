"""The supervisor of a site's worker process."""

import logging
import sys

from fl_sim.engines.processes import SupervisedProcess
from fl_sim.site.ipc import IpcDirectory
from fl_sim.utils.errors import RunError

log = logging.getLogger("fl_sim")

_MAX_FAILED_STARTS = 3
# A SuperNode uploads two pieces at once, and gives each 30 s. At 0.5 Mbit/s, these take 17 s.
_UPLOAD_PIECE_BYTES = 2**19


class Worker:
    """Keeps one worker process alive, and replaces it between the operator's commands."""

    def __init__(self, ipc: IpcDirectory) -> None:
        self._ipc, self._failed_starts = ipc, 0
        self._log = ipc.state.path / "worker.log"
        self._start()

    def keep_alive(self) -> None:
        if not self._process.has_exited():
            return
        self._failed_starts = 0 if self._ipc.get("ready") else self._failed_starts + 1
        if self._failed_starts == _MAX_FAILED_STARTS:
            raise RunError(
                f"the site's worker cannot start. Its log ends:\n{self._process.log_text()[-1500:]}"
            )
        if not self._ipc.get("retire"):
            log.warning("the worker died, and is being restarted. See %s.", self._log)
        self.replace()

    def retire(self) -> None:
        """Ask the worker to exit once idle. Only a process's end frees all of a GPU's memory."""
        if not self._ipc.try_put("retire", "yes"):
            self.replace()

    def replace(self) -> None:
        self.close()
        self._start()

    def close(self) -> None:
        self._process.close()

    def _start(self) -> None:
        self._ipc.drop("retire", "ready")
        self._process = SupervisedProcess()
        environment = self._process.environment
        environment.setdefault("FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE", str(_UPLOAD_PIECE_BYTES))
        command = [sys.executable, "-P", "-m", "fl_sim.site.worker_process"]
        self._process.start([*command, str(self._ipc.state.path)], log=self._log)
