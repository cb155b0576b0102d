"""Puts the runs that wait for approval to a person at a terminal, or to a host program."""

import logging
import os
import select
import shlex
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from fl_sim.site.approvals import Approvals, Request
from fl_sim.site.state import SiteState
from fl_sim.utils.errors import InputError

log = logging.getLogger("fl_sim")

Approver = Callable[[Request], bool | None]
"""None leaves the request waiting."""

_typing = threading.Lock()


class Asker:
    def __init__(self, state: SiteState, approver: Approver | None) -> None:
        self._approvals, self._approver = Approvals(state), approver
        self._shown: set[str] = set()

    def ask_what_is_new(self) -> None:
        waiting = {request["id"]: request for request in self._approvals.waiting()}
        for name in waiting.keys() - self._shown:
            log.warning(
                "the server asks for a run: %s\nTo approve it: fl-sim approve %s %s",
                *(waiting[name]["summary"], shlex.quote(str(self._approvals.state.path)), name),
            )
            threading.Thread(target=self._decide, args=(waiting[name],), daemon=True).start()
        self._shown = set(waiting)

    def _decide(self, request: Request) -> None:
        try:
            approved = self._approver(request) if self._approver else None
        except Exception:  # a host's callback may raise anything
            log.exception("the approval failed, so the run is declined")
            approved = False
        if approved is not None:
            with suppress(InputError):  # somebody else was quicker
                self._approvals.answer(request["id"], approved)
                log.info("%s the request %s", "approved" if approved else "declined", request["id"])


def ask_at_terminal(state: SiteState, request: Request) -> bool | None:
    """Until it is answered, here or elsewhere."""
    import termios

    def is_waiting() -> bool:
        return request in Approvals(state).waiting()

    with _typing, suppress(OSError, ValueError, AttributeError):  # it may have no input
        if os.isatty(keyboard := sys.stdin.fileno()):
            if os.tcgetpgrp(keyboard) != os.getpgrp():  # reading would suspend a background job
                return None
            termios.tcflush(keyboard, termios.TCIFLUSH)  # what was typed before answers nothing
        line = b"\n"
        while is_waiting():
            if line.endswith(b"\n"):
                log.info("Or approve the request %s here? [y/n]", request["id"])
                line = b""
            if select.select([keyboard], [], [], 0.2)[0]:
                if not (typed := os.read(keyboard, 1)):
                    break
                line += typed
                if typed == b"\n" and (word := line.strip().lower()) in (b"y", b"yes", b"n", b"no"):
                    return word.startswith(b"y")
    return None
