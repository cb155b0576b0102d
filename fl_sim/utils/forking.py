"""Background work in forked processes, which start quickly since they need to import nothing."""

import multiprocessing
import pickle
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import cache
from multiprocessing.process import BaseProcess
from typing import TypeVar

from fl_sim.utils.cores import usable_cores

Result = TypeVar("Result")

_MAX_CHILDREN = 8

_allowed = False
_children: list[BaseProcess] = []


def allow_forking() -> None:
    """Enable forking. Only the process's owner may, since a host's threads could hold locks."""
    global _allowed
    _allowed = sys.platform == "linux" and usable_cores() > 1


def in_background(work: Callable[[], Result]) -> Callable[[], Result]:
    """Start the work, and return a function that waits for its result.

    The work is done in this process if forking is not possible, or if the child fails.
    """
    _children[:] = [child for child in _children if child.is_alive()]
    if not _allowed or len(_children) >= _MAX_CHILDREN:
        result = work()
        return lambda: result
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - a pipe would block the child

    def run_in_child() -> None:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, signal.SIG_DFL)  # only the parent reports it
        pickle.dump(work(), file)

    child = multiprocessing.get_context("fork").Process(target=run_in_child)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about PyTorch's idle threads
        child.start()
    _children.append(child)

    @cache
    def wait() -> Result:
        with file:
            child.join()
            file.seek(0)
            return work() if child.exitcode else pickle.load(file)

    return wait
