"""Importing PyTorch, timm and Flower: quickly, and leaving a host program as it was."""

import gc
import random
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    collecting, state = gc.isenabled(), random.getstate()
    gc.disable()  # imports make a million objects and no garbage
    try:
        yield
    finally:
        random.setstate(state)  # importing Flower draws from the host's generator
        if collecting:
            gc.enable()
