"""The share of a machine that a container or a Slurm job may use. The system reports all of it."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path("/")


def allotted_cores() -> float:
    limits = [_slurm("SLURM_CPUS_PER_TASK") or _slurm("SLURM_CPUS_ON_NODE") or math.inf]
    for group in _groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((group / f).read_text() for f in files).split())
                limits += [quota / period] * (quota > 0)
    return min(limits)


def usable_memory() -> int:
    """In bytes."""
    cpus = _slurm("SLURM_CPUS_PER_TASK") or _slurm("SLURM_CPUS_ON_NODE")
    megabytes = _slurm("SLURM_MEM_PER_NODE") or cpus * _slurm("SLURM_MEM_PER_CPU")
    limits = [int(psutil.virtual_memory().total), *[megabytes * 2**20] * bool(megabytes)]
    for group in _groups("memory"):
        for file in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((group / file).read_text()))
    return min(limits)


def _slurm(variable: str) -> int:
    return int(text) if (text := os.environ.get(variable, "")).isdecimal() else 0


def _groups(controller: str) -> Iterator[Path]:
    """This process's control groups, of either version, and those above them."""
    with suppress(OSError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                for one in (group, *group.parents):
                    yield ROOT / "sys/fs/cgroup" / controllers / one
