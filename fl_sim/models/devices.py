"""Where a model runs, and in what precision."""

import logging
import os
import string
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from fl_sim.utils.errors import InputError

log = logging.getLogger("fl_sim")


def choose_device(wanted: str) -> torch.device:
    """Return the device that the setting `device` means. `auto` passes over an unusable GPU."""
    problem = _cuda_problem() if wanted in ("auto", "cuda") else ""
    if problem and wanted == "cuda":
        raise InputError(f"device = cuda, but {problem}")
    if problem:
        _warn_once(f"using the CPU, because {problem}")
        return torch.device("cpu")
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


@cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)


def _cuda_problem() -> str:
    """Say why PyTorch cannot use this machine's NVIDIA GPU, or return "" if nothing is wrong."""
    # Counting the devices asks the driver, and so works even where CUDA cannot start.
    if not torch.version.cuda or not torch.cuda.device_count():
        return ""
    build = f"PyTorch {torch.__version__}, which is built for CUDA {torch.version.cuda}"
    if not torch.cuda.is_available():
        return (
            f"{build}, cannot start on this machine's GPU ({_cuda_start_error()}). Update the "
            "NVIDIA driver, or install a build of PyTorch for the CUDA that `nvidia-smi` shows."
        )
    for gpu in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(gpu)
        if not has_kernels_for(major, minor, torch.cuda.get_arch_list()):
            return (
                f"{build}, has no kernels for the {torch.cuda.get_device_name(gpu)} (compute "
                f"capability {major}.{minor}). Install a build of PyTorch that supports it, or "
                "hide that card with CUDA_VISIBLE_DEVICES."
            )
    return ""


def _cuda_start_error() -> str:
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return str(error).partition(". ")[0]
    return "for no stated reason"


def has_kernels_for(major: int, minor: int, architectures: Sequence[str]) -> bool:
    """Say whether a build for some architectures, such as "sm_86", runs on a compute capability.

    A binary (sm_) runs on later cards of its major version, and PTX (compute_) on all later cards.
    """
    for architecture in architectures:
        kind, _, number = architecture.partition("_")
        built = divmod(int(number.rstrip(string.ascii_lowercase)), 10)
        if built <= (major, minor) and (kind == "compute" or built[0] == major):
            return True
    return not architectures


def has_lost_cuda_context() -> bool:
    """Say whether an error has made CUDA unusable for the rest of this process's life."""
    if not torch.cuda.is_initialized():
        return False
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"the {torch.cuda.get_device_name(device)}"
    return "the CPU" if device.type == "cpu" else "the Apple GPU"


@contextmanager
def preserve_torch_state() -> Iterator[None]:
    """Restore the caller's thread count and PyTorch's random state afterwards."""
    threads = torch.get_num_threads()
    cpu_state = torch.get_rng_state()
    gpu_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_rng_state(cpu_state)
        if gpu_states and not has_lost_cuda_context():
            torch.cuda.set_rng_state_all(gpu_states)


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
