"""A site's long-lived worker process: `python -m fl_sim.site.worker_process STATE`.

It answers every message with the site's installed package, and never opens the server's app.
"""

import gc
import json
import os
import sys
import time
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path

import httpx
from flwr.app import Error, Message

from fl_sim.client.app import answer, load_libraries, sendable
from fl_sim.protocol.messages import is_greeting, read_instructions
from fl_sim.site.flower_runtime import Claim, SuperNodeRuntime
from fl_sim.site.ipc import Activity, IpcDirectory
from fl_sim.site.state import SiteState
from fl_sim.utils.errors import RunError
from fl_sim.utils.terminal import show_log

_APP_FAILED = 2  # among Flower's error codes
_DIED = "the site's worker died, perhaps for lack of memory, and is being restarted"


def run_worker(ipc: IpcDirectory) -> None:
    """Answer messages until the main process asks the worker to retire."""
    _fail_abandoned_message(ipc)
    load_libraries()
    gc.freeze()
    ipc.try_put("ready", "yes")
    while not ipc.get("retire"):
        port = ipc.get("port")
        if port:
            with suppress(httpx.HTTPError), closing(_connect(ipc, port)) as runtime:
                _serve(runtime, ipc)
        time.sleep(0.1)  # the SuperNode is starting


def _connect(ipc: IpcDirectory, port: str) -> SuperNodeRuntime:
    authority, secret = (ipc.file(name).read_bytes() for name in ("authority.crt", "secret"))
    return SuperNodeRuntime(int(port), authority, secret)


def _fail_abandoned_message(ipc: IpcDirectory) -> None:
    """Fail the last worker's message, or the server and SuperNode would wait a minute for it."""
    text, port = ipc.get("claim"), ipc.get("port")
    if text and port:
        claim = Claim(**json.loads(text))
        with suppress(httpx.HTTPError), closing(_connect(ipc, port)) as runtime:
            runtime.reply(claim, _failure(claim.message, ipc.get("why") or _DIED, ipc.state))
    ipc.drop("claim", "why")


def _serve(runtime: SuperNodeRuntime, ipc: IpcDirectory) -> None:
    from fl_sim.models.devices import has_lost_cuda_context  # PyTorch is loaded by now

    idle_since = time.monotonic()
    while not ipc.get("retire"):
        claim = runtime.claim()
        if not claim:
            idle_seconds = time.monotonic() - idle_since
            time.sleep(min(0.02 + idle_seconds / 50, 0.5))  # poll less often as the pause grows
            continue
        ipc.try_put("claim", json.dumps(asdict(claim)))
        try:
            with runtime.heartbeat():
                runtime.reply(claim, _reply_to(runtime, claim, ipc))
        finally:
            ipc.drop("claim")
        if has_lost_cuda_context():
            sys.exit("the GPU failed, so this worker ends, and a new one takes its place.")
        gc.collect()  # Flower's records refer to one another, and hold the weights
        idle_since = time.monotonic()


def _reply_to(runtime: SuperNodeRuntime, claim: Claim, ipc: IpcDirectory) -> Message:
    try:
        message = runtime.read(claim)
        if not is_greeting(message):
            instruction = read_instructions(message)[-1]
            server_round = instruction.round_info.round if instruction.round_info else None
            activity = Activity(
                launch=instruction.launch,
                run=instruction.job.run_id,
                kind=instruction.kind,
                round=server_round,
            )
            ipc.put("work", activity.model_dump_json())
        return Message(answer(message, ipc.state), reply_to=message)
    except httpx.HTTPError:
        raise
    except Exception as error:  # whatever is sent, the site must go on serving
        return _failure(claim.message, sendable(error), ipc.state)


def _failure(message: Message, reason: str, state: SiteState) -> Message:
    with suppress(RunError):  # a full disk must not leave the server waiting
        state.log_sent("message", report={"error": reason[:500]})
    return Message(Error(_APP_FAILED, reason[:500]), reply_to=message)


if __name__ == "__main__":
    os.umask(0o077)
    show_log(sys.stdout)
    run_worker(IpcDirectory(SiteState(Path(sys.argv[1]))))
