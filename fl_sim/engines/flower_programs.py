"""A simulation's Flower programs, as copies of one process that imports Flower for them all.

`python -m fl_sim.engines.flower_programs PORT` starts a SuperLink. Once the working folder has a
SUBMISSION, it gives that to `flwr`, and starts the run as a SuperExec would. They end together.
"""

import gc
import json
import multiprocessing
import sys
from importlib.metadata import distribution
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from fl_sim.engines.processes import is_listening
from fl_sim.utils.imports import collector_paused

SUBMISSION = "submission.json"


def _load(program: str) -> Any:
    with collector_paused():
        main = distribution("flwr").entry_points[program].load()
        gc.freeze()
    return main


def _become(program: str, *words: str) -> None:
    sys.argv = [program, *words]
    _load(program)()


def _start(program: str, *words: str) -> BaseProcess:
    _load(program)
    # Elsewhere, a forked copy may not use the system's own libraries.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    process: BaseProcess = context.Process(target=_become, args=(program, *words))
    process.start()
    return process


def _take_task(address: str) -> str:
    """Flower documents the isolation mode `process`, but not these names."""
    from flwr.proto.runtime_pb2 import AcquireTaskRequest
    from flwr.supercore.constant import TaskType
    from flwr.supercore.runtime import RuntimeHttpClient

    queue = RuntimeHttpClient.from_server_address(address, True, None, [])
    token = queue.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.SIMULATION])).token
    queue.close()
    return token


def supervise(port: int) -> None:
    place = ["--insecure", "--host", "127.0.0.1", "--port", str(port)]
    superlink = _start("flower-superlink", "--simulation", "--isolation", "process", *place)
    _load("flwr-simulation")
    while not (Path(SUBMISSION).exists() and is_listening(port)):
        if wait([superlink.sentinel], timeout=0.02):
            return
    _start("flwr", *json.loads(Path(SUBMISSION).read_text(encoding="utf-8"))).join()
    if token := _take_task(address := f"127.0.0.1:{port}"):
        flags = ["--insecure", "--runtime-api-address", address, "--token", token]
        wait([superlink.sentinel, _start("flwr-simulation", *flags).sentinel])


if __name__ == "__main__":
    try:
        supervise(int(sys.argv[1]))
    finally:
        for child in multiprocessing.active_children():
            child.kill()
