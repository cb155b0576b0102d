"""Importing PyTorch, timm and Flower quickly, and without side effects on a host program."""

import gc
import logging
import random
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from fl_sim.utils.errors import InputError


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, for work that makes a million objects and little garbage."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Speed up the imports in the block, and keep the state of Python's random generator."""
    state = random.getstate()
    try:
        with collector_paused():
            yield
    finally:
        random.setstate(state)  # importing Flower draws from the host's generator


@cache
def import_opacus() -> None:
    """Import Opacus, which would configure the root logger if that had no handler."""
    root, placeholder = logging.getLogger(), logging.NullHandler()
    root.addHandler(placeholder)
    try:
        import_module("opacus")
    finally:
        root.removeHandler(placeholder)


def require_extra(extra: str, *modules: str) -> None:
    """Raise an InputError that names the extra to install, if any of its modules is missing."""
    missing = [name for name in modules if find_spec(name) is None]
    if missing:
        raise InputError(
            f"this needs {missing[0]}, which is not installed. In fl-sim's folder, run: "
            f"{shlex.quote(sys.executable)} -m pip install '.[{extra}]'"
        )
