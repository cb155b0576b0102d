"""Flower's simulation on Ray, under a SuperLink that belongs to this launcher alone."""

import math
from dataclasses import dataclass

from fl_sim.engines.flower import FlowerEngine, write_connection
from fl_sim.engines.processes import free_port, is_listening


@dataclass(frozen=True)
class Resources:
    workers: int
    threads: int
    gpus: int = 0
    cluster: str = ""

    def federation_config(self) -> str:
        # Rounded down, or the last worker's share would not fit on its GPU.
        share = math.floor(1e4 / math.ceil(self.workers / self.gpus)) / 1e4 if self.gpus else 0.0
        config = {
            "num-supernodes": self.workers,
            "client-resources-num-cpus": self.threads,
            "client-resources-num-gpus": share,
        }
        if not self.cluster:  # Flower starts as many workers as the CPUs hold
            config["init-args-num-cpus"] = self.workers * self.threads
        return " ".join(f"{key}={value}" for key, value in config.items())


class RayEngine(FlowerEngine):
    def __init__(self, resources: Resources) -> None:
        super().__init__()
        self._resources = resources

    def _connect(self) -> list[str]:
        processes, port = self._processes, free_port()
        processes.environment["RAY_ADDRESS"] = self._resources.cluster or "local"
        if self._resources.cluster:
            del processes.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
        processes.start(
            [
                "flower-superlink",
                "--insecure",
                "--simulation",
                "--host",
                "127.0.0.1",
                "--port",
                str(port),
            ]
        )
        write_connection(processes, {"address": f"127.0.0.1:{port}", "insecure": True})
        processes.wait_until(lambda: is_listening(port), "Flower's SuperLink")
        return ["--federation-config", self._resources.federation_config()]
