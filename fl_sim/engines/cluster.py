"""The resources of an existing Ray cluster. Run as a program, this module prints them."""

import json
import sys
from contextlib import closing
from dataclasses import dataclass

from fl_sim.engines.processes import SupervisedProcess
from fl_sim.utils.errors import InputError, RunError

_ANSWER_SECONDS = 90
_OUTPUT_PREFIX = "nodes: "


@dataclass(frozen=True)
class ClusterNode:
    cpus: int
    gpus: int
    memory: float


def cluster_nodes(address: str) -> list[ClusterNode]:
    """List the cluster's nodes, from a subprocess that keeps Ray and its output out of this one."""
    with closing(SupervisedProcess()) as processes:
        del processes.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
        try:
            output = processes.call(
                [sys.executable, "-P", "-m", __name__, address], _ANSWER_SECONDS
            )
        except RunError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise InputError(f"cannot reach a Ray cluster at {address}: {cause}") from error
    line = output.rpartition(_OUTPUT_PREFIX)[2].partition("\n")[0]
    return [
        ClusterNode(int(node.get("CPU", 0)), int(node.get("GPU", 0)), node.get("memory", 0))
        for node in json.loads(line)
    ]


if __name__ == "__main__":
    import ray

    ray.init(sys.argv[1], log_to_driver=False)
    print(_OUTPUT_PREFIX + json.dumps([node["Resources"] for node in ray.nodes() if node["Alive"]]))
