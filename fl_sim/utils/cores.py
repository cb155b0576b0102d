"""Using this machine's cores for the server's work on whole models, which all workers wait for."""

import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fl_sim.utils.resource_limits import allotted_cores

_MAX_THREADS = 8  # the work is bound by memory bandwidth

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(cores or 1, allotted_cores())))


def on_all_cores(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map over threads, keeping the order. It helps only work that releases the GIL."""
    with ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as pool:
        return list(pool.map(work, items))
