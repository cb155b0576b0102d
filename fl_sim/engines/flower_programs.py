"""A simulation's Flower programs, forked from one process so that Flower is imported once.

`python -m fl_sim.engines.flower_programs PORT` starts a SuperLink. Once the working folder has the
file SUBMISSION, it passes the arguments in it to `flwr`, and starts the run as a SuperExec would.
When the SuperLink or the run ends, so do the rest.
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
    """Import one of Flower's console scripts, and return its main function."""
    with collector_paused():
        main = distribution("flwr").entry_points[program].load()
        gc.freeze()
    return main


def _run_program(program: str, *words: str) -> None:
    sys.argv = [program, *words]
    _load(program)()


def _start(program: str, *words: str) -> BaseProcess:
    _load(program)
    # On macOS, system libraries are not safe to use after a fork.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    process: BaseProcess = context.Process(target=_run_program, args=(program, *words))
    process.start()
    return process


def _acquire_task(address: str) -> str:
    """Return the simulation task's token. Flower documents this mode, but not these names."""
    from flwr.proto.runtime_pb2 import AcquireTaskRequest
    from flwr.supercore.constant import TaskType
    from flwr.supercore.runtime import RuntimeHttpClient

    queue = RuntimeHttpClient.from_server_address(address, True, None, [])
    token = queue.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.SIMULATION])).token
    queue.close()
    return token


def supervise(port: int) -> None:
    address_flags = ["--insecure", "--host", "127.0.0.1", "--port", str(port)]
    superlink = _start("flower-superlink", "--simulation", "--isolation", "process", *address_flags)
    _load("flwr-simulation")
    while not (Path(SUBMISSION).exists() and is_listening(port)):
        if wait([superlink.sentinel], timeout=0.02):
            return
    _start("flwr", *json.loads(Path(SUBMISSION).read_text(encoding="utf-8"))).join()
    address = f"127.0.0.1:{port}"
    token = _acquire_task(address)
    if token:
        flags = ["--insecure", "--runtime-api-address", address, "--token", token]
        simulation = _start("flwr-simulation", *flags)
        wait([superlink.sentinel, simulation.sentinel])


if __name__ == "__main__":
    try:
        supervise(int(sys.argv[1]))
    finally:
        for child in multiprocessing.active_children():
            child.kill()
