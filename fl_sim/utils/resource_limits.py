"""The cores and memory that a container or a Slurm job may use, which the system overstates."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path("/")


def allotted_cores() -> float:
    """Return the CPU quota, or infinity if there is none."""
    limits = [_slurm_cpus() or math.inf]
    for group in _cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join((group / file).read_text() for file in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    limits.append(quota / period)
    return min(limits)


def usable_memory() -> int:
    """Return the memory that this process may use, in bytes."""
    limits = [int(psutil.virtual_memory().total)]
    megabytes = _slurm("SLURM_MEM_PER_NODE") or _slurm_cpus() * _slurm("SLURM_MEM_PER_CPU")
    if megabytes:
        limits.append(megabytes * 2**20)
    for group in _cgroups("memory"):
        for file in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((group / file).read_text()))
    return min(limits)


def _slurm_cpus() -> int:
    return _slurm("SLURM_CPUS_PER_TASK") or _slurm("SLURM_CPUS_ON_NODE")


def _slurm(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's control groups, of version 1 or 2, and their ancestors."""
    with suppress(OSError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                for ancestor in (group, *group.parents):
                    yield ROOT / "sys/fs/cgroup" / controllers / ancestor
