"""Flower's simulation on Ray, under a SuperLink that belongs to this launcher alone."""

import json
import math
import os
import sys
from dataclasses import dataclass, field, replace

from fl_sim.engines import flower_programs
from fl_sim.engines.base import EngineSlot
from fl_sim.engines.flower import FlowerEngine, write_connection
from fl_sim.engines.processes import free_port
from fl_sim.io.files import write_text
from fl_sim.settings.fields import Settings
from fl_sim.utils.cores import usable_cores
from fl_sim.utils.resource_limits import usable_memory

# Or glibc hands a step's memory back to the system, and the next step faults it in page by page.
_ALLOCATOR = ":".join(
    f"glibc.malloc.{key}={value}"
    for key, value in {"mmap_threshold": 2**25, "trim_threshold": 2**28, "hugetlb": 1}.items()
)
_GUESSED_WORKER_BYTES = 2**31
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


@dataclass(frozen=True)
class Resources:
    workers: int
    threads: int
    gpus: int = 0
    cluster: str = ""
    cpus_each: int = 0
    """If more than `threads`: on a cluster, only this keeps too many workers off one node."""
    room: int = field(default=0, compare=False)
    """The most workers that would fit. So many will do, if they have been started already."""

    def simulation_config(self) -> str:
        # Rounded down, or the last worker's share would not fit on its GPU.
        share = math.floor(1e4 / math.ceil(self.workers / self.gpus)) / 1e4 if self.gpus else 0.0
        config = {
            "num-supernodes": self.workers,
            "client-resources-num-cpus": max(self.threads, self.cpus_each),
            "client-resources-num-gpus": share,
        }
        if not self.cluster:  # Flower starts as many workers as the CPUs hold
            config["init-args-num-cpus"] = self.workers * self.threads
        return " ".join(f"{key}={value}" for key, value in config.items())


def cluster_address(settings: Settings) -> str:
    """Empty for a simulation on this machine alone, and for real sites."""
    address = settings.ray_address or os.environ.get("RAY_ADDRESS", "")
    on_ray = settings.engine == "ray" and not settings.federation
    return address if on_ray and address != "local" else ""


class RayEngine(FlowerEngine):
    """Its SuperLink starts at once, and Ray with `warm_up` or its first request."""

    def __init__(self, cluster: str, resources: Resources | None = None) -> None:
        super().__init__()
        self._cluster, self._resources = cluster, resources
        self._port, environment = free_port(), self._processes.environment
        environment["RAY_ADDRESS"] = cluster or "local"
        if cluster:
            del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
        # Flower's workers have an environment of their own, so these would never be used.
        environment["RAY_enable_worker_prestart"] = "0"
        environment["RAY_prestart_worker_first_driver"] = "0"
        environment.setdefault("GLIBC_TUNABLES", _ALLOCATOR)
        self._processes.start([sys.executable, "-m", flower_programs.__name__, str(self._port)])

    def takes(self, resources: Resources) -> bool:
        """One that was started before a run could be planned takes the first that it is offered."""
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
    """So that Flower, and if it can be sized yet Ray, start while this process loads PyTorch."""
    if settings.engine != "ray" or settings.federation:
        return
    engine = RayEngine(cluster := cluster_address(settings))
    slot.engine(lambda _: False, lambda: engine)
    if not cluster and _is_without_gpu(settings):
        fitting = min(usable_cores() // settings.threads, usable_memory() // _GUESSED_WORKER_BYTES)
        workers = settings.workers or max(1, min(fitting, settings.clients))
        engine.takes(Resources(workers, settings.threads))
        engine.warm_up()


def _is_without_gpu(settings: Settings) -> bool:
    """As far as can be told without PyTorch. A wrong guess costs only a restart."""
    if settings.device != "auto":
        return settings.device == "cpu"
    return sys.platform == "linux" and not any(map(os.path.exists, _GPU_DEVICES))
