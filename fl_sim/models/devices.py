"""Where a model runs, and in what precision."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from fl_sim.utils.errors import InputError


def choose_device(wanted: str) -> torch.device:
    present: dict[str, Callable[[], bool]] = {
        "cuda": torch.cuda.is_available,
        "mps": torch.backends.mps.is_available,
        "cpu": lambda: True,
    }
    if wanted == "auto":
        return torch.device(next(name for name, is_present in present.items() if is_present()))
    if not present[wanted]():
        raise InputError(
            f"device = {wanted}, but PyTorch finds no such device here. Use auto or cpu."
        )
    return torch.device(wanted)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"the {torch.cuda.get_device_name(device)}"
    return "the CPU" if device.type == "cpu" else "the Apple GPU"


@contextmanager
def preserve_torch_state() -> Iterator[None]:
    """Restore the caller's thread count and PyTorch's random state afterwards."""
    threads = torch.get_num_threads()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        torch.set_num_threads(threads)


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the CPU and one device. `torch.manual_seed` seeds all, at the cost of a small step."""
    torch.default_generator.manual_seed(seed)
    if device.type in ("cuda", "mps"):
        getattr(torch, device.type).manual_seed(seed)


@contextmanager
def repeatable_kernels() -> Iterator[None]:
    """Require deterministic kernels. A GPU otherwise sums attention's gradients in any order."""
    if torch.__version__ < "2.10":  # older releases refuse to multiply matrices without this
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    settings: Any = torch.utils.deterministic
    mode = torch.get_deterministic_debug_mode()
    fills = settings.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("error")  # "warn" would leave attention as it is
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = fills


def is_unrepeatable(error: RuntimeError) -> bool:
    """Say whether an error is `repeatable_kernels` refusing an operation."""
    return "use_deterministic_algorithms" in str(error)


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    return torch.autocast(device.type, torch.bfloat16) if precision == "bf16" else nullcontext()


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that this process has used on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource  # late, because Windows lacks it and can still load a model and predict

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError)
        and any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    )
