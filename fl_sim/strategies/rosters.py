"""Which Flower node serves which client, and how the server waits for them."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from flwr.app import Message
from flwr.serverapp import Grid

from fl_sim.basics.errors import EngineError

_NODE_WAIT_SECONDS = 120

Seats = list[tuple[int, list[str]]]
"""For each message, its node and its clients."""


@dataclass(frozen=True)
class SimulatedRoster:
    """Any node serves any client."""

    batched: bool = True
    """Flower hands a node ten messages a second at most, so one message carries many clients.

    Each worker gets them all, the largest first, and claims one at a time: cores differ in speed.
    """

    def seat(self, costs: dict[str, int], grid: Grid, first: int = 0) -> Seats:
        nodes = self.nodes(grid)
        clients = sorted(costs, key=lambda client: -costs[client])
        busy = min(len(nodes), len(clients))
        lists = [clients] * busy if self.batched else [[c] for c in clients]
        return [(nodes[(first + i) % len(nodes)], listed) for i, listed in enumerate(lists)]

    def nodes(self, grid: Grid) -> list[int]:
        """The ServerApp can start before any node has registered."""
        deadline = time.monotonic() + _NODE_WAIT_SECONDS
        while not (nodes := sorted(grid.get_node_ids())):
            if time.monotonic() > deadline:
                raise EngineError("no simulated node started.")
            time.sleep(0.05)
        return nodes

    def exchange(self, grid: Grid, messages: Iterable[Message], timeout: float) -> list[Message]:
        """The ClientApp reports its clients' errors itself, so any other is the engine's."""
        replies, missing = collect(grid, messages, timeout, pause=0.01, until_error=True)
        for reply in replies:
            if reply.has_error():
                raise EngineError(f"a worker died: {str(reply.error.reason).splitlines()[0][:300]}")
        if missing:
            raise EngineError(f"a worker gave no answer within round-timeout ({timeout:g} s).")
        return replies


@dataclass(frozen=True)
class SiteRoster:
    """Each node is one site, known by the key that it was provisioned with."""

    sites: dict[str, int]

    def seat(self, costs: dict[str, int], grid: Grid, first: int = 0) -> Seats:
        online = set(grid.get_node_ids())
        return [(self.sites[site], [site]) for site in costs if self.sites[site] in online]

    def exchange(self, grid: Grid, messages: Iterable[Message], timeout: float) -> list[Message]:
        return collect(grid, messages, timeout, pause=0.25, until_error=False)[0]


Roster = SimulatedRoster | SiteRoster


def collect(
    grid: Grid, messages: Iterable[Message], timeout: float, pause: float, until_error: bool
) -> tuple[list[Message], bool]:
    """The replies, and whether time ran out. Flower's loop is slower and never stops early."""
    outgoing = list(messages)
    waiting = set(grid.push_messages(outgoing)) if outgoing else set()
    started = time.monotonic()
    replies: list[Message] = []
    while waiting:
        arrived = list(grid.pull_messages(waiting))
        replies += arrived
        waiting -= {reply.metadata.reply_to_message_id for reply in arrived}
        if not waiting or (until_error and any(reply.has_error() for reply in arrived)):
            break
        if (waited := time.monotonic() - started) > timeout:
            return replies, True
        # Asking takes a core from the workers, so a long wait asks less often.
        time.sleep(max(pause, min(waited / 50, 0.1)))
    return replies, False
