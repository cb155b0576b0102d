"""Detecting a stuck SuperNode: after an error that it does not retry, its process stays alive."""

import re
import time
from pathlib import Path

_LEVEL = re.compile(rb"^(?:\x1b\[\d+m)?(INFO|WARNING|ERROR) ", re.MULTILINE)


class Watchdog:
    """Watches a SuperNode's log. One that still works soon logs something after an error."""

    def __init__(self, log: Path, patience: float = 10) -> None:
        log.touch()
        self._log, self._patience = log, patience
        self._read_up_to = log.stat().st_size
        self._error_at: float | None = None

    def has_given_up(self) -> bool:
        with self._log.open("rb") as file:
            file.seek(self._read_up_to)
            levels = _LEVEL.findall(file.read())
            self._read_up_to = file.tell()
        if levels:
            self._error_at = time.monotonic() if levels[-1] == b"ERROR" else None
            return False
        return self._error_at is not None and time.monotonic() - self._error_at >= self._patience
