"""How the launcher talks to its ServerApp: requests and answers as files in a private folder.

`flwr run` exits 0 when a ServerApp raises, and starts one engine for each run. Through the
mailbox, the launcher learns each run's true outcome, and a sweep's runs share one engine.
"""

import os
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import psutil

from fl_sim.basics.errors import EngineError, InputError, MachineError, RunError
from fl_sim.basics.files import read_json, write_json

_ERRORS = {kind.__name__: kind for kind in (InputError, RunError, EngineError, MachineError)}
_PAUSE = 0.05


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


@dataclass
class Mailbox:
    folder: Path
    _sent: int = 0

    def server(self) -> psutil.Process | None:
        """The ServerApp's process, once it has started."""
        if not (self.folder / "server.json").exists():
            return None
        try:
            return psutil.Process(read_json(self.folder / "server.json"))
        except (psutil.Error, InputError) as error:
            raise EngineError("the ServerApp's process died.") from error

    def ask(self, request: dict[str, Any], while_waiting: Callable[[], None] = lambda: None) -> Any:
        server, self._sent = self.server(), self._sent + 1
        write_json(self.folder / f"request-{self._sent}.json", request)
        while not (file := self.folder / f"answer-{self._sent}.json").exists():
            if server is None or not (_is_alive(server) or file.exists()):
                raise EngineError("the ServerApp's process died.")
            while_waiting()
            time.sleep(_PAUSE)
        answer = read_json(file)
        if "error" in answer:
            raise _ERRORS[answer["error"]](answer["text"])
        return answer["value"]

    def serve(self, handle: Callable[[dict[str, Any]], object], launcher: int) -> None:
        """Answer requests until the launcher closes the mailbox or dies."""
        threading.Thread(
            target=self._exit_with, args=(psutil.Process(launcher),), daemon=True
        ).start()
        write_json(self.folder / "server.json", os.getpid())
        for number in count(1):
            while not (file := self.folder / f"request-{number}.json").exists():
                time.sleep(_PAUSE)
            if not (request := read_json(file)):
                return
            write_json(self.folder / f"answer-{number}.json", _outcome(handle, request))

    def close(self) -> None:
        write_json(self.folder / f"request-{self._sent + 1}.json", {})

    def _exit_with(self, launcher: psutil.Process) -> NoReturn:
        # The launcher holds the run folder's lock, so nothing may write there without it.
        while _is_alive(launcher):
            time.sleep(0.25)
        os._exit(1)


def _outcome(
    handle: Callable[[dict[str, Any]], object], request: dict[str, Any]
) -> dict[str, object]:
    try:
        return {"value": handle(request)}
    except (InputError, RunError) as error:
        return {"error": type(error).__name__, "text": str(error)}
    except Exception:
        return {"error": "RunError", "text": f"the server failed:\n{traceback.format_exc()}"}
