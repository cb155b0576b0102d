"""A site's one warm worker: `python -m fl_sim.site.worker_process STATE`.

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
from fl_sim.protocol.messages import is_greeting, read_tasks
from fl_sim.site.flower_runtime import Claim, SuperNodeRuntime
from fl_sim.site.ipc import Desk, Work
from fl_sim.site.state import SiteState
from fl_sim.utils.errors import RunError
from fl_sim.utils.terminal import show_log

_APP_FAILED = 2  # among Flower's error codes
_DIED = "the site's worker died, perhaps for lack of memory, and is being restarted"


def reside(desk: Desk) -> None:
    """Until it is told to retire."""
    _answer_for_the_dead(desk)
    load_libraries()
    gc.freeze()
    desk.put("ready", "yes")
    while not desk.get("retire"):
        if port := desk.get("port"):
            with suppress(httpx.HTTPError), closing(_connect(desk, port)) as runtime:
                _serve(runtime, desk)
        time.sleep(0.1)  # the SuperNode is starting


def _connect(desk: Desk, port: str) -> SuperNodeRuntime:
    authority, secret = (desk.file(name).read_bytes() for name in ("authority.crt", "secret"))
    return SuperNodeRuntime(int(port), authority, secret)


def _answer_for_the_dead(desk: Desk) -> None:
    """Or the server, and the SuperNode, would wait a minute for the last worker's reply."""
    if (text := desk.get("claim")) and (port := desk.get("port")):
        claim = Claim(**json.loads(text))
        with suppress(httpx.HTTPError), closing(_connect(desk, port)) as runtime:
            runtime.reply(claim, _failure(claim.message, desk.get("why") or _DIED, desk.state))
    desk.drop("claim", "why")


def _serve(runtime: SuperNodeRuntime, desk: Desk) -> None:
    idle_since = time.monotonic()
    while not desk.get("retire"):
        if not (claim := runtime.claim()):
            time.sleep(min(0.02 + (time.monotonic() - idle_since) / 50, 0.5))
            continue
        desk.put("claim", json.dumps(asdict(claim)))
        try:
            with runtime.beating():
                runtime.reply(claim, _reply_to(runtime, claim, desk))
        finally:
            desk.drop("claim")
        gc.collect()  # Flower's records refer to one another, and hold the weights
        idle_since = time.monotonic()


def _reply_to(runtime: SuperNodeRuntime, claim: Claim, desk: Desk) -> Message:
    try:
        message = runtime.read(claim)
        if not is_greeting(message):
            task = read_tasks(message)[-1]
            number = task.turn.round if task.turn else None
            work = Work(launch=task.launch, run=task.job.run_id, kind=task.kind, round=number)
            desk.put("work", work.model_dump_json())
        return Message(answer(message, desk.state), reply_to=message)
    except httpx.HTTPError:
        raise
    except Exception as error:  # whatever is sent, the site must go on serving
        return _failure(claim.message, sendable(error), desk.state)


def _failure(message: Message, reason: str, state: SiteState) -> Message:
    with suppress(RunError):  # a full disk must not leave the server waiting
        state.log_sent("message", report={"error": reason[:500]})
    return Message(Error(_APP_FAILED, reason[:500]), reply_to=message)


if __name__ == "__main__":
    os.umask(0o077)
    show_log(sys.stdout)
    reside(Desk(SiteState(Path(sys.argv[1]))))
