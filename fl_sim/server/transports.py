"""The transports, by which the server reaches clients on simulated workers or on real sites."""

import itertools
import logging
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from fl_sim.protocol.job import Job
from fl_sim.protocol.messages import (
    ClientResult,
    Instruction,
    greeting,
    instruction_message,
    read_results,
)
from fl_sim.protocol.plan import Plan
from fl_sim.protocol.privacy import Offer
from fl_sim.protocol.queries import Query
from fl_sim.protocol.shared_folder import SharedFolder
from fl_sim.protocol.wires import FileWire, FlatWire, Wire
from fl_sim.server.concurrent_pulls import ConcurrentPulls
from fl_sim.server.site_queries import query_sites
from fl_sim.utils.errors import EngineError, MachineError, RunError, listing

log = logging.getLogger("fl_sim")

_NODE_WAIT_SECONDS = 120
_START_SECONDS = 600
_QUIET_WAIT_SECONDS = 3
_GPU_NOT_FOUND = "the cluster declares GPUs, but PyTorch finds none in the workers, which use CPUs."
_GPU_NOT_GIVEN = (
    "this machine's GPU is unused, since Flower gives clients none by default. Add:\n"
    "--federation-config 'num-supernodes=4 client-resources-num-cpus=1 "
    "client-resources-num-gpus=0.25'"
)


@dataclass(frozen=True)
class Assignment:
    """The node that one message goes to, and the clients that it asks that node to serve."""

    node: int
    clients: list[str]
    queue: str = ""
    """An id shared by assignments of the same clients. The first node to claim one serves it."""


class Transport(ABC):
    """A way to reach the clients over a Flower grid."""

    grid: Grid
    wire: Wire
    joins_requests = False
    """Whether a message costs enough for one to carry an evaluation and the next training."""

    @abstractmethod
    def instruction(self, job: Job, **fields: Any) -> Instruction:
        """Build an instruction, with the fields that this transport's nodes need."""

    @abstractmethod
    def assign(self, workloads: dict[str, int], first: int = 0) -> list[Assignment]:
        """Assign clients to nodes. `first` is the number of messages that go out before these."""

    @abstractmethod
    def deliver(self, messages: Iterable[Message], timeout: float) -> list[Message]:
        """Send the messages, and return the replies that arrive in time."""

    @abstractmethod
    def await_clients(self, plan: Plan, resuming: bool) -> None:
        """Wait until the run can begin, or raise if it cannot."""

    def await_return(self, timeout: float) -> bool:
        """Wait for absent clients, and say whether all can be reached again."""
        return False

    def reserve(self, plan: Plan) -> None:  # noqa: B027
        """Have each site with a privacy limit set aside the run's cost, or raise."""

    def cancel(self, plan: Plan) -> None:  # noqa: B027
        """Have each site with a privacy limit end the run, and get back what it has not used."""

    def check_result(self, result: ClientResult) -> None:  # noqa: B027
        """Raise if one client's failure is a reason to stop the run."""


class WorkerTransport(Transport):
    """The transport of a simulation, in which any node serves any client from the run folder.

    Flower hands a node ten messages a second at most, so one message carries many clients.
    Each worker gets them all, the largest first, and claims one at a time: cores differ in speed.
    """

    def __init__(self, grid: Grid, folder: SharedFolder) -> None:
        self.grid = grid
        self.wire = FileWire(folder.exchange)
        self._folder = folder

    def instruction(self, job: Job, **fields: Any) -> Instruction:
        return Instruction(job=job, wire=self.wire.kind, folder=str(self._folder.path), **fields)

    def assign(self, workloads: dict[str, int], first: int = 0) -> list[Assignment]:
        nodes = self._nodes(first)[: len(workloads)]
        clients = _largest_first(workloads)
        queue = uuid.uuid4().hex if len(nodes) > 1 else ""
        return [Assignment(node, clients, queue) for node in nodes]

    def deliver(self, messages: Iterable[Message], timeout: float) -> list[Message]:
        replies, timed_out = send_and_collect(
            self.grid, messages, timeout, poll_seconds=0.01, stop_on_error=True
        )
        # The ClientApp reports its clients' errors itself, so any other is the engine's.
        for reply in replies:
            if reply.has_error():
                raise EngineError(f"a worker died: {str(reply.error.reason).splitlines()[0][:300]}")
        if timed_out:
            raise EngineError(f"a worker gave no answer within round-timeout ({timeout:g} s).")
        return replies

    def await_clients(self, plan: Plan, resuming: bool) -> None:
        """Have each worker show that it sees the run's folders, and log their devices."""
        instruction = self.instruction(plan.job, kind="check", versions={plan.job.clients[0]: 0})
        messages = [
            instruction_message(instruction, None, node, _START_SECONDS) for node in self._nodes()
        ]
        replies = self.deliver(messages, _START_SECONDS)
        results = [result for reply in replies for result in read_results(reply)]
        for result in results:
            if result.error:
                raise RunError(result.error)
        places = Counter(result.place for result in results)
        log.info("workers: %s", listing(f"{n} on {place}" for place, n in sorted(places.items())))
        if plan.device == "cuda" and all(result.device == "cpu" for result in results):
            log.warning("%s", _GPU_NOT_FOUND if plan.settings.ray_address else _GPU_NOT_GIVEN)

    def check_result(self, result: ClientResult) -> None:
        if result.machine_fault:  # every client is on that machine
            raise MachineError(result.error)

    def _nodes(self, first: int = 0) -> list[int]:
        """List the workers' nodes, rotated so that successive messages go to different ones."""
        nodes = _worker_nodes(self.grid)
        start = first % len(nodes)
        return nodes[start:] + nodes[:start]


class WrappedWorkerTransport(WorkerTransport):
    """The transport of a simulation inside a user's own Flower loop.

    It sends real arrays, and one client to a message, so that Flower's wrappers see true weights.
    """

    def __init__(self, grid: Grid, folder: SharedFolder) -> None:
        super().__init__(grid, folder)
        self.wire = Wire()

    def assign(self, workloads: dict[str, int], first: int = 0) -> list[Assignment]:
        nodes = itertools.cycle(self._nodes(first))
        return [Assignment(next(nodes), [client]) for client in _largest_first(workloads)]


class SiteTransport(Transport):
    """The transport to real sites. Each node is one site, known by its provisioned key."""

    joins_requests = True

    def __init__(
        self,
        grid: Grid,
        nodes: dict[str, int],
        wire: Wire | None = None,
        launch: str = "",
        wake_file: Path | None = None,
    ) -> None:
        self.grid = grid
        self.wire = wire or FlatWire()
        self.nodes = nodes
        self._launch = launch
        self._wake_file = wake_file
        self._offers: dict[str, Offer] = {}
        # A grid in this process does a node's work when its reply is pulled.
        self._pull = None if getattr(grid, "is_inline", False) else ConcurrentPulls(grid)

    def instruction(self, job: Job, **fields: Any) -> Instruction:
        fields |= {"launch": self._launch, "offers": self._offers}
        return Instruction(job=job.portable(), wire=self.wire.kind, **fields)

    def query_message(
        self,
        job: Job,
        kind: str,
        site: str,
        ttl: float = 0,
        query: Query | None = None,
        arrays: ArrayRecord | None = None,
    ) -> Message:
        """Build a message to one site that is no part of a round."""
        instruction = self.instruction(job, kind=kind, versions={site: 0}, query=query or Query())
        return instruction_message(instruction, arrays, self.nodes[site], ttl)

    def assign(self, workloads: dict[str, int], first: int = 0) -> list[Assignment]:
        return [Assignment(self.nodes[site], [site]) for site in self.online(workloads)]

    def deliver(self, messages: Iterable[Message], timeout: float) -> list[Message]:
        replies, _ = send_and_collect(
            self.grid,
            messages,
            timeout,
            poll_seconds=0.05,
            wake_file=self._wake_file,
            pull=self._pull,
        )
        return replies

    def await_clients(self, plan: Plan, resuming: bool) -> None:
        if not plan.settings.uses_secagg:
            self.wait(plan.settings.site_timeout, required=not resuming)
            return
        site_infos = query_sites(self, "offer", plan.job)
        self._offers = {site: info.offer for site, info in site_infos.items() if info.offer}

    def reserve(self, plan: Plan) -> None:
        query_sites(self, "reserve", plan.job, list(plan.limits))

    def cancel(self, plan: Plan) -> None:
        sites = self.online(plan.limits)
        messages = [self.query_message(plan.job, "cancel", site) for site in sites]
        self.deliver(messages, plan.settings.site_timeout)

    def await_return(self, timeout: float) -> bool:
        self.wait(timeout, required=False)
        return len(self.online(self.nodes)) == len(self.nodes)

    def online(self, sites: Iterable[str]) -> list[str]:
        """Return those of the sites that are connected now."""
        nodes = set(self.grid.get_node_ids())
        return [site for site in sites if self.nodes[site] in nodes]

    def wait(self, timeout: float, required: bool) -> None:
        """Wait for every site to connect. If some do not, raise only if they are `required`."""
        started = time.monotonic()
        has_logged = False
        expected = {site for site, node in self.nodes.items() if node}
        while True:
            absent = sorted(expected.difference(self.online(expected)))
            if not absent:
                return
            waited = time.monotonic() - started
            if waited > _QUIET_WAIT_SECONDS and not has_logged:
                log.info("waiting for these sites to connect: %s", listing(absent))
                has_logged = True
            if waited > timeout:
                break
            time.sleep(0.5)
        if required:
            raise RunError(
                f"these sites did not connect within site-timeout ({timeout:g} s): "
                f"{listing(absent)}.\n"
                "Start them, or revoke them with `fl-sim provision`."
            )


def warm_workers(grid: Grid) -> None:
    """Have the workers load their libraries. Any failure shows again when they are given work."""
    messages = [greeting(node, _START_SECONDS, warm=True) for node in _worker_nodes(grid)]
    send_and_collect(grid, messages, _START_SECONDS, poll_seconds=0.01, stop_on_error=True)


def _worker_nodes(grid: Grid) -> list[int]:
    """List the simulation's nodes, waiting for one: the ServerApp can start before any."""
    deadline = time.monotonic() + _NODE_WAIT_SECONDS
    while True:
        nodes = sorted(grid.get_node_ids())
        if nodes:
            return nodes
        if time.monotonic() > deadline:
            raise EngineError("no simulated node started.")
        time.sleep(0.05)


def _largest_first(workloads: dict[str, int]) -> list[str]:
    return sorted(workloads, key=lambda client: -workloads[client])


def send_and_collect(
    grid: Grid,
    messages: Iterable[Message],
    timeout: float,
    poll_seconds: float,
    stop_on_error: bool = False,
    wake_file: Path | None = None,
    pull: Callable[[Iterable[str]], Iterable[Message]] | None = None,
) -> tuple[list[Message], bool]:
    """Send messages, and return their replies and whether the time ran out.

    Flower's `send_and_receive` polls more slowly, and never stops early. Touching `wake_file`
    tells the server's proxy that messages are waiting. `pull` replaces the grid's `pull_messages`.
    """
    outgoing = list(messages)
    waiting = set(grid.push_messages(outgoing)) if outgoing else set()
    if wake_file:
        with suppress(OSError):  # the proxy also polls by itself, though less often
            wake_file.touch()
    started = time.monotonic()
    replies: list[Message] = []
    while waiting:
        arrived = list((pull or grid.pull_messages)(waiting))
        replies += arrived
        waiting -= {reply.metadata.reply_to_message_id for reply in arrived}
        has_error = any(reply.has_error() for reply in arrived)
        if not waiting or (stop_on_error and has_error):
            break
        waited = time.monotonic() - started
        if waited > timeout:
            return replies, True
        # Polling takes a core from the workers, so a long wait polls less often.
        time.sleep(max(poll_seconds, min(waited / 50, 0.1)))
    return replies, False
