"""Time and memory of a command, with all the processes that it starts."""

import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_megabytes: float
    """Resident memory, summed over the processes. Pages that they share count for each."""


def measure(command: list[Any], **options: Any) -> Measurement:
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([str(word) for word in command], **options)
    while True:
        resident = 0
        with suppress(psutil.Error):
            resident = sum(one.memory_info().rss for one in [process, *process.children(True)])
        peak = max(peak, resident)
        with suppress(psutil.TimeoutExpired):
            if status := process.wait(0.2):
                raise subprocess.CalledProcessError(status, command)
            return Measurement(time.perf_counter() - started, peak / 1e6)
