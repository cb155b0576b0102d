"""Prompts for the runs that wait for approval, at a terminal or through a host's callback."""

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
"""Return True to approve a request, False to decline it, or None to leave it waiting."""

_terminal_lock = threading.Lock()


class ApprovalPrompter:
    """Shows each new request once, and passes it to the approver on a thread of its own."""

    def __init__(self, state: SiteState, approver: Approver | None) -> None:
        self._approvals, self._approver = Approvals(state), approver
        self._shown: set[str] = set()

    def prompt_for_new_requests(self) -> None:
        waiting = {request["id"]: request for request in self._approvals.waiting()}
        for request_id in waiting.keys() - self._shown:
            request = waiting[request_id]
            log.warning(
                "the server asks for a run: %s\nTo approve it: fl-sim approve %s %s",
                request["summary"],
                shlex.quote(str(self._approvals.state.path)),
                request_id,
            )
            threading.Thread(target=self._decide, args=(request,), daemon=True).start()
        self._shown = set(waiting)

    def _decide(self, request: Request) -> None:
        try:
            approved = self._approver(request) if self._approver else None
        except Exception:  # a host's callback may raise anything
            log.exception("the approval failed, so the run is declined")
            approved = False
        if approved is not None:
            with suppress(InputError):  # somebody else has already answered
                self._approvals.answer(request["id"], approved)
                log.info("%s the request %s", "approved" if approved else "declined", request["id"])


def ask_at_terminal(state: SiteState, request: Request) -> bool | None:
    """Prompt until the request is answered. Return None if it was not answered here."""
    import termios

    with _terminal_lock, suppress(OSError, ValueError, AttributeError):  # stdin may be closed
        stdin = sys.stdin.fileno()
        if os.isatty(stdin):
            if os.tcgetpgrp(stdin) != os.getpgrp():  # reading would suspend a background job
                return None
            termios.tcflush(stdin, termios.TCIFLUSH)  # earlier typing is not an answer
        return _read_answer(stdin, state, request)
    return None


def _read_answer(stdin: int, state: SiteState, request: Request) -> bool | None:
    line = b"\n"
    while request in Approvals(state).waiting():
        if line.endswith(b"\n"):
            log.info("Or approve the request %s here? [y/n]", request["id"])
            line = b""
        readable, _, _ = select.select([stdin], [], [], 0.2)
        if not readable:
            continue
        typed = os.read(stdin, 1)
        if not typed:
            break
        line += typed
        word = line.strip().lower()
        if typed == b"\n" and word in (b"y", b"yes", b"n", b"no"):
            return word.startswith(b"y")
    return None
