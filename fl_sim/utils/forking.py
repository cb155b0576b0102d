"""Work in forked copies of this process, which need to import nothing."""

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

_MOST_COPIES = 8

_allowed = False
_children: list[BaseProcess] = []


def allow_forking() -> None:
    """For a program that owns its process. A host's other threads could hold locks."""
    global _allowed
    _allowed = sys.platform == "linux" and usable_cores() > 1


def in_background(work: Callable[[], Result]) -> Callable[[], Result]:
    """Returns a function that waits for the result. If the copy failed, it does the work."""
    _children[:] = [child for child in _children if child.is_alive()]
    if not _allowed or len(_children) >= _MOST_COPIES:
        result = work()
        return lambda: result
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - a pipe would keep the copy waiting

    def in_the_copy() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)  # the parent alone tells of an interruption
        pickle.dump(work(), file)

    child = multiprocessing.get_context("fork").Process(target=in_the_copy)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of PyTorch's idle threads
        child.start()
    _children.append(child)

    @cache
    def wait() -> Result:
        with file:
            child.join()
            file.seek(0)
            return work() if child.exitcode else pickle.load(file)

    return wait
