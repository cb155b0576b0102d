"""Pulling each site's reply in a thread of its own, so that a slow upload delays no other.

Flower's `pull_messages` blocks until the whole of a reply has arrived. Meanwhile the caller could
neither keep its time-out nor collect the other replies, which expire.
"""

import threading
from collections.abc import Iterable
from concurrent.futures import Future, wait

from flwr.app import Message
from flwr.serverapp import Grid

_WAIT_SECONDS = 0.05


class ConcurrentPulls:
    """A stand-in for `Grid.pull_messages`, which returns only the replies that are complete."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._pulls: dict[str, Future[list[Message]]] = {}

    def __call__(self, message_ids: Iterable[str]) -> list[Message]:
        # A pull that is no longer wanted goes on by itself, and its reply is dropped.
        self._pulls = {
            message_id: self._pulls.get(message_id) or self._start(message_id)
            for message_id in message_ids
        }
        wait(self._pulls.values(), timeout=_WAIT_SECONDS)
        finished = [message_id for message_id, pull in self._pulls.items() if pull.done()]
        return [reply for message_id in finished for reply in self._pulls.pop(message_id).result()]

    def _start(self, message_id: str) -> Future[list[Message]]:
        future: Future[list[Message]] = Future()

        def pull() -> None:
            try:
                future.set_result(list(self._grid.pull_messages([message_id])))
            except Exception as error:  # it is raised again in the caller's thread
                future.set_exception(error)

        # A thread pool would make the process wait, at its exit, for an abandoned upload.
        threading.Thread(target=pull, daemon=True).start()
        return future
