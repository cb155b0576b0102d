"""What the nodes of an existing Ray cluster have. Run as a program, it asks one."""

import json
import sys
from contextlib import closing
from dataclasses import dataclass

from fl_sim.engines.processes import Supervised
from fl_sim.utils.errors import InputError, RunError

_ANSWER_SECONDS = 90
_MARK = "nodes: "


@dataclass(frozen=True)
class ClusterNode:
    cpus: int
    gpus: int
    memory: float


def cluster_nodes(address: str) -> list[ClusterNode]:
    """In a process of its own, which keeps Ray out of the caller's and quiet."""
    with closing(Supervised()) as processes:
        del processes.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
        try:
            output = processes.call(
                [sys.executable, "-P", "-m", __name__, address], _ANSWER_SECONDS
            )
        except RunError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise InputError(f"cannot reach a Ray cluster at {address}: {cause}") from error
    return [
        ClusterNode(int(one.get("CPU", 0)), int(one.get("GPU", 0)), one.get("memory", 0))
        for one in json.loads(output.rpartition(_MARK)[2].partition("\n")[0])
    ]


if __name__ == "__main__":
    import ray

    ray.init(sys.argv[1], log_to_driver=False)
    print(_MARK + json.dumps([node["Resources"] for node in ray.nodes() if node["Alive"]]))
