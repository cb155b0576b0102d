"""Flower's simulation on Ray, under a SuperLink that belongs to this launcher alone."""

import json
import math
import os
import sys
from dataclasses import dataclass, field, replace
from importlib.util import find_spec

from fl_sim.engines import flower_programs
from fl_sim.engines.base import EngineSlot
from fl_sim.engines.flower import FlowerEngine, write_connection
from fl_sim.engines.processes import free_port
from fl_sim.io.files import write_text
from fl_sim.settings.fields import Settings
from fl_sim.utils.cores import usable_cores
from fl_sim.utils.errors import InputError
from fl_sim.utils.resource_limits import usable_memory

# Otherwise glibc returns a step's memory to the system, and the next faults it in page by page.
_ALLOCATOR = ":".join(
    f"glibc.malloc.{key}={value}"
    for key, value in {"mmap_threshold": 2**25, "trim_threshold": 2**28, "hugetlb": 1}.items()
)
_GUESSED_WORKER_BYTES = 2**31
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


@dataclass(frozen=True)
class Resources:
    """How many workers a simulation has, and what each is given."""

    workers: int
    threads: int
    gpus: int = 0
    cluster: str = ""
    cpus_each: int = 0
    """The CPUs to request, if above `threads`. On a cluster, only this limits workers per node."""
    room: int = field(default=0, compare=False)
    """The most workers that would fit. A running engine with up to that many can be reused."""

    def simulation_config(self) -> str:
        share = 0.0
        if self.gpus:
            workers_per_gpu = math.ceil(self.workers / self.gpus)
            # Rounded down, or the last worker's share would not fit on its GPU.
            share = math.floor(1e4 / workers_per_gpu) / 1e4
        config = {
            "num-supernodes": self.workers,
            "client-resources-num-cpus": max(self.threads, self.cpus_each),
            "client-resources-num-gpus": share,
        }
        if not self.cluster:  # Flower starts as many workers as the CPUs hold
            config["init-args-num-cpus"] = self.workers * self.threads
        return " ".join(f"{key}={value}" for key, value in config.items())


def cluster_address(settings: Settings) -> str:
    """Return the Ray cluster's address, or "" for a local simulation and for real sites."""
    address = settings.ray_address or os.environ.get("RAY_ADDRESS", "")
    on_ray = settings.engine == "ray" and not settings.federation
    return address if on_ray and address != "local" else ""


def require_ray() -> None:
    if find_spec("ray") is None:
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        raise InputError(
            f"the engine ray needs Ray, which is not installed for this Python ({python}). Ray has "
            "no wheel for Python 3.15, nor on Windows from 3.13 on. Use `--engine inline`."
        )


class RayEngine(FlowerEngine):
    """An engine whose SuperLink starts at once, and Ray at `warm_up` or the first request."""

    def __init__(self, cluster: str, resources: Resources | None = None) -> None:
        require_ray()
        super().__init__()
        self._cluster, self._resources = cluster, resources
        self._port = free_port()
        environment = self._processes.environment
        environment["RAY_ADDRESS"] = cluster or "local"
        if cluster:
            del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
        # Flower's workers have an environment of their own, so these would never be used.
        environment["RAY_enable_worker_prestart"] = "0"
        environment["RAY_prestart_worker_first_driver"] = "0"
        environment.setdefault("GLIBC_TUNABLES", _ALLOCATOR)
        self._processes.start([sys.executable, "-m", flower_programs.__name__, str(self._port)])

    def takes(self, resources: Resources) -> bool:
        """Say whether the engine can serve a run that needs these resources.

        An engine that was started before any run was planned adopts the first that it is offered.
        """
        if self._resources is None and resources.cluster == self._cluster:
            self._resources = resources
        if self._resources and resources.workers <= self._resources.workers <= resources.room:
            resources = replace(resources, workers=self._resources.workers)
        return self._resources == resources

    def _connect(self) -> list[str]:
        assert self._resources
        write_connection(self._processes, {"address": f"127.0.0.1:{self._port}", "insecure": True})
        return ["--federation-config", self._resources.simulation_config()]

    def _submit(self, words: list[str]) -> None:
        write_text(self._processes.home / flower_programs.SUBMISSION, json.dumps(words))


def start_early(slot: EngineSlot, settings: Settings) -> None:
    """Start Flower, and Ray if it can be sized yet, while this process imports PyTorch."""
    if settings.engine != "ray" or settings.federation:
        return
    cluster = cluster_address(settings)
    engine = RayEngine(cluster)
    slot.engine(lambda _: False, lambda: engine)
    if not cluster and _is_without_gpu(settings):
        fitting = min(usable_cores() // settings.threads, usable_memory() // _GUESSED_WORKER_BYTES)
        workers = settings.workers or max(1, min(fitting, settings.clients))
        engine.takes(Resources(workers, settings.threads))
        engine.warm_up()


def _is_without_gpu(settings: Settings) -> bool:
    """Guess without PyTorch whether there is no GPU. A wrong guess costs only a restart."""
    if settings.device != "auto":
        return settings.device == "cpu"
    return sys.platform == "linux" and not any(map(os.path.exists, _GPU_DEVICES))
