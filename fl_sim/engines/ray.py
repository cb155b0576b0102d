"""Flower's simulation on Ray, under a SuperLink that belongs to this launcher alone."""

import math
import os
from dataclasses import dataclass

from fl_sim.engines.base import EngineSlot
from fl_sim.engines.flower import FlowerEngine, write_connection
from fl_sim.engines.processes import free_port, is_listening
from fl_sim.settings.fields import Settings

# Or glibc hands a step's memory back to the system, and the next step faults it in page by page.
_ALLOCATOR = ":".join(
    f"glibc.malloc.{key}={value}"
    for key, value in {"mmap_threshold": 2**25, "trim_threshold": 2**28, "hugetlb": 1}.items()
)


@dataclass(frozen=True)
class Resources:
    workers: int
    threads: int
    gpus: int = 0
    cluster: str = ""
    cpus_each: int = 0
    """If more than `threads`: on a cluster, only this keeps too many workers off one node."""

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
    """Its SuperLink starts at once, and Ray with its first request."""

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
        address = ["--host", "127.0.0.1", "--port", str(self._port)]
        self._processes.start(["flower-superlink", "--insecure", "--simulation", *address])

    def takes(self, resources: Resources) -> bool:
        """One that was started before a run could be planned takes the first that it is offered."""
        if self._resources is None and resources.cluster == self._cluster:
            self._resources = resources
        return self._resources == resources

    def _connect(self) -> list[str]:
        assert self._resources
        write_connection(self._processes, {"address": f"127.0.0.1:{self._port}", "insecure": True})
        self._processes.wait_until(lambda: is_listening(self._port), "Flower's SuperLink")
        return ["--federation-config", self._resources.simulation_config()]


def start_early(slot: EngineSlot, settings: Settings) -> None:
    """So that Flower's SuperLink starts while this process loads PyTorch and checks the data."""
    if settings.engine == "ray" and not settings.federation:
        slot.engine(lambda _: False, lambda: RayEngine(cluster_address(settings)))
