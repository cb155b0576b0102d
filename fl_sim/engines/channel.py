"""The channel between the launcher and its ServerApp: JSON over a socket in a private folder.

`flwr run` exits 0 when a ServerApp raises, and starts one engine for each run. Over this channel,
the launcher learns each run's true outcome, and a sweep's runs share one engine.
"""

import json
import logging
import os
import queue
import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from typing import Any

import psutil

from fl_sim.engines.base import Json, OnEvent
from fl_sim.utils.errors import EngineError, InputError, MachineError, RunError

log = logging.getLogger("fl_sim")

_ERRORS = (InputError, EngineError, MachineError, RunError)
"""The errors that cross the channel, by their index here. Any other arrives as the last."""


class ServerAppChannel:
    """The launcher's end of the channel."""

    def __init__(self, address: Path) -> None:
        self.address = address
        self._listener = socket.create_server(str(address), family=socket.AF_UNIX)
        self._connection: Connection | None = None
        self._server: psutil.Process | None = None

    def is_connected(self) -> bool:
        """Accept the ServerApp's connection if it is waiting, and say whether there is one."""
        if not self._connection and wait([self._listener], timeout=0):
            self._connection = Connection(self._listener.accept()[0].detach())
            with suppress(psutil.Error):
                self._server = psutil.Process(self._receive()["pid"])
        return self._connection is not None

    def ask(self, request: Json, on_event: OnEvent, while_waiting: Callable[[], None]) -> Any:
        """Send a request, pass on its events and log lines, and return its result."""
        assert self._connection
        with suppress(OSError):  # a dead connection is reported when receiving fails
            _send(self._connection, request)
        answer: Json = {}
        while not answer.keys() & {"error", "value"}:
            while_waiting()
            answer = self._receive() if wait([self._connection], timeout=0.25) else {}
            if "event" in answer:
                on_event(answer["event"])
            elif "log" in answer:
                log.log(answer["level"], "%s", answer["log"])
        if "error" in answer:
            raise _ERRORS[answer["error"]](answer["text"])
        return answer["value"]

    def close(self) -> None:
        """Close the channel, which makes the ServerApp exit."""
        self._listener.close()
        if self._connection:
            self._connection.close()

    def await_end(self) -> None:
        """Give the ServerApp's process two seconds to exit, and then kill it."""
        with suppress(psutil.Error):
            if self._server:
                _, alive = psutil.wait_procs([self._server], timeout=2)
                if alive:
                    self._server.kill()

    def _receive(self) -> Json:
        assert self._connection
        try:
            return dict(json.loads(self._connection.recv_bytes()))
        except (EOFError, OSError) as error:
            raise EngineError("the ServerApp's process died.") from error


class _LogForwarder(logging.Handler):
    """Sends log records to the launcher, since nobody watches Flower's own log."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        _send(self._connection, {"log": record.getMessage(), "level": record.levelno})


def serve(address: str, handle: Callable[[Json, OnEvent], object]) -> None:
    """Answer requests in the ServerApp, until the launcher closes the channel or dies."""
    connection = Client(address, family="AF_UNIX")
    busy = threading.Event()
    requests: queue.SimpleQueue[Json | None] = queue.SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while request := json.loads(connection.recv_bytes()):
                busy.set()
                requests.put(request)
        if busy.is_set():  # the launcher held the run folder's lock, so nothing may write there now
            os._exit(1)
        requests.put(None)

    _send(connection, {"pid": os.getpid()})
    log.addHandler(_LogForwarder(connection))
    threading.Thread(target=listen, daemon=True).start()
    while request := requests.get():
        try:
            answer = {"value": handle(request, lambda event: _send(connection, {"event": event}))}
        except _ERRORS as error:
            kind = next(
                index for index, error_type in enumerate(_ERRORS) if isinstance(error, error_type)
            )
            answer = {"error": kind, "text": str(error)}
        except Exception:
            answer = {"error": -1, "text": f"the server failed:\n{traceback.format_exc()}"}
        busy.clear()
        _send(connection, answer)


def _send(connection: Connection, value: object) -> None:
    connection.send_bytes(json.dumps(value).encode())
