"""Time and memory of a command, with all the processes that it starts."""

import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

_TICK_SECONDS = 0.02
_TICKS_BETWEEN_MEMORY_READINGS = 25


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_megabytes: float
    line_seconds: list[float]
    """When each line of the watched file appeared: one clock for every program's rounds."""
    busy_seconds: list[float]
    """For how long the average Ray worker had been at work by then, or 0 if there is none."""


def measure(command: list[Any], watched: Path | None = None, **options: Any) -> Measurement:
    started, peak, size, ticks = time.perf_counter(), 0, 0, 0
    lines: list[float] = []
    busy: list[float] = []
    with subprocess.Popen([str(word) for word in command], **options) as process:
        try:
            while True:
                status, seconds = process.poll(), time.perf_counter() - started
                if watched and watched.exists() and size != (size := watched.stat().st_size):
                    new_lines = watched.read_bytes().count(b"\n") - len(lines)
                    lines += [seconds] * new_lines
                    busy += [_busy_seconds(process.pid)] * new_lines
                if status is not None:
                    break
                if (ticks := ticks + 1) % _TICKS_BETWEEN_MEMORY_READINGS == 0:
                    peak = max(peak, _resident_bytes(process.pid))
                time.sleep(_TICK_SECONDS)
        finally:
            process.terminate()
    if status:
        raise subprocess.CalledProcessError(status, command)
    return Measurement(seconds, peak / 1e6, lines, busy)


def _busy_seconds(pid: int) -> float:
    """Average, over the Ray workers, the time that Linux has had each running or ready to run."""
    by_worker = []
    with suppress(psutil.Error, OSError):
        for process in psutil.Process(pid).children(recursive=True):
            if process.name().startswith("ray::ClientApp"):
                running, ready, _ = Path(f"/proc/{process.pid}/schedstat").read_text().split()
                by_worker.append((int(running) + int(ready)) / 1e9)
    return sum(by_worker) / max(1, len(by_worker))


def _resident_bytes(pid: int) -> int:
    """Each process's own pages, and the largest one's mapped files: mostly the same libraries."""
    own, mapped = 0, 0
    with suppress(psutil.Error):
        for process in [root := psutil.Process(pid), *root.children(recursive=True)]:
            with suppress(psutil.Error):
                memory = process.memory_info()
                shared = getattr(memory, "shared", 0)
                own += process.memory_full_info().uss if _is_fork(process) else memory.rss - shared
                mapped = max(mapped, shared)
    return own + mapped


def _is_fork(process: psutil.Process) -> bool:
    """Its resident size counts its parent's pages again. The exact reading is too slow for all."""
    parent = process.parent()
    return parent is not None and parent.cmdline() == process.cmdline()
