"""The two ways to reach clients: on simulated workers, and on real sites."""

import logging
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fl_sim.protocol.messages import (
    ClientResult,
    Instruction,
    greeting,
    instruction_message,
    read_results,
)
from fl_sim.protocol.plan import Job, Offer, Plan
from fl_sim.protocol.shared_folder import SharedFolder
from fl_sim.protocol.wires import FileWire, FlatWire, Wire
from fl_sim.server.site_queries import query_sites
from fl_sim.utils.errors import EngineError, MachineError, RunError, listing

log = logging.getLogger("fl_sim")

_NODE_WAIT_SECONDS = 120
_START_SECONDS = 600
_PATIENT_SECONDS = 3
_GPU_NOT_FOUND = "the cluster declares GPUs, but PyTorch finds none in the workers, which use CPUs."
_GPU_NOT_GIVEN = (
    "this machine's GPU is unused, since Flower gives clients none by default. Add:\n"
    "--federation-config 'num-supernodes=4 client-resources-num-cpus=1 "
    "client-resources-num-gpus=0.25'"
)


@dataclass(frozen=True)
class Seat:
    """One message's node and clients."""

    node: int
    clients: list[str]
    queue: str = ""
    """Names the seats that have the same clients. Each goes to the first node to claim it."""


class Transport(ABC):
    grid: Grid
    wire: Wire
    joins_requests = False
    """Whether a message costs enough for one to carry an evaluation and the next training."""

    @abstractmethod
    def instruction(self, job: Job, **fields: Any) -> Instruction: ...

    @abstractmethod
    def seat(self, costs: dict[str, int], first: int = 0) -> list[Seat]:
        """`first` counts the messages that go out with these."""

    @abstractmethod
    def deliver(self, messages: Iterable[Message], timeout: float) -> list[Message]: ...

    @abstractmethod
    def await_clients(self, plan: Plan, resuming: bool) -> None: ...

    def await_return(self, timeout: float) -> bool:
        """Whether every client can be reached again."""
        return False

    def reserve(self, plan: Plan) -> None:  # noqa: B027
        """Have each site with a privacy limit set aside the run's cost, or raise."""

    def cancel(self, plan: Plan) -> None:  # noqa: B027
        """Have those sites end the run, and give back what it has not used."""

    def vet(self, report: ClientResult) -> None:  # noqa: B027
        """Raise if one client's failure is a reason to stop."""


class Workers(Transport):
    """Any node serves any client, from the run folder.

    Flower hands a node ten messages a second at most, so one message carries many clients.
    Each worker gets them all, the largest first, and claims one at a time: cores differ in speed.
    """

    def __init__(self, grid: Grid, folder: SharedFolder) -> None:
        self.grid, self.wire, self._folder = grid, FileWire(folder.exchange), folder

    def instruction(self, job: Job, **fields: Any) -> Instruction:
        return Instruction(job=job, wire=self.wire.kind, folder=str(self._folder.path), **fields)

    def seat(self, costs: dict[str, int], first: int = 0) -> list[Seat]:
        nodes, clients = self._nodes(first)[: len(costs)], _largest_first(costs)
        queue = uuid.uuid4().hex if len(nodes) > 1 else ""
        return [Seat(node, clients, queue) for node in nodes]

    def deliver(self, messages: Iterable[Message], timeout: float) -> list[Message]:
        """The ClientApp reports its clients' errors itself, so any other is the engine's."""
        replies, missing = collect(self.grid, messages, timeout, pause=0.01, until_error=True)
        for reply in replies:
            if reply.has_error():
                raise EngineError(f"a worker died: {str(reply.error.reason).splitlines()[0][:300]}")
        if missing:
            raise EngineError(f"a worker gave no answer within round-timeout ({timeout:g} s).")
        return replies

    def await_clients(self, plan: Plan, resuming: bool) -> None:
        """Each worker shows that it sees the run's folders."""
        instruction = self.instruction(plan.job, kind="check", versions={plan.job.clients[0]: 0})
        messages = [
            instruction_message(instruction, None, node, _START_SECONDS) for node in self._nodes()
        ]
        replies = self.deliver(messages, _START_SECONDS)
        reports = [report for reply in replies for report in read_results(reply)]
        for report in reports:
            if report.error:
                raise RunError(report.error)
        places = Counter(report.place for report in reports)
        log.info("workers: %s", listing(f"{n} on {place}" for place, n in sorted(places.items())))
        if plan.device == "cuda" and all(report.device == "cpu" for report in reports):
            log.warning("%s", _GPU_NOT_FOUND if plan.settings.ray_address else _GPU_NOT_GIVEN)

    def vet(self, report: ClientResult) -> None:
        if report.machine_fault:  # every client is on that machine
            raise MachineError(report.error)

    def _nodes(self, first: int = 0) -> list[int]:
        nodes = _worker_nodes(self.grid)
        return nodes[first % len(nodes) :] + nodes[: first % len(nodes)]


class WrappedWorkers(Workers):
    """Real arrays and one client to a message, so that Flower's wrappers act on true weights."""

    def __init__(self, grid: Grid, folder: SharedFolder) -> None:
        self.grid, self.wire, self._folder = grid, Wire(), folder

    def seat(self, costs: dict[str, int], first: int = 0) -> list[Seat]:
        nodes = self._nodes(first)
        return [Seat(nodes[i % len(nodes)], [one]) for i, one in enumerate(_largest_first(costs))]


class Sites(Transport):
    """Each node is one site, known by the key that it was provisioned with."""

    joins_requests = True

    def __init__(
        self,
        grid: Grid,
        nodes: dict[str, int],
        wire: Wire | None = None,
        launch: str = "",
        bell: Path | None = None,
    ) -> None:
        self.grid, self.wire, self.nodes = grid, wire or FlatWire(), nodes
        self._launch, self._bell = launch, bell
        self._offers: dict[str, Offer] = {}

    def instruction(self, job: Job, **fields: Any) -> Instruction:
        fields |= {"launch": self._launch, "offers": self._offers}
        return Instruction(job=job.portable(), wire=self.wire.kind, **fields)

    def seat(self, costs: dict[str, int], first: int = 0) -> list[Seat]:
        return [Seat(self.nodes[site], [site]) for site in self.online(costs)]

    def deliver(self, messages: Iterable[Message], timeout: float) -> list[Message]:
        return collect(self.grid, messages, timeout, 0.05, until_error=False, bell=self._bell)[0]

    def await_clients(self, plan: Plan, resuming: bool) -> None:
        if not plan.settings.uses_secagg:
            self.wait(plan.settings.site_timeout, required=not resuming)
            return
        site_infos = query_sites(self, "offer", plan.job)
        self._offers = {site: one.offer for site, one in site_infos.items() if one.offer}

    def reserve(self, plan: Plan) -> None:
        query_sites(self, "reserve", plan.job, list(plan.limits))

    def cancel(self, plan: Plan) -> None:
        messages = [
            instruction_message(
                self.instruction(plan.job, kind="cancel", versions={site: 0}), None, node
            )
            for site in self.online(plan.limits)
            for node in [self.nodes[site]]
        ]
        self.deliver(messages, plan.settings.site_timeout)

    def await_return(self, timeout: float) -> bool:
        self.wait(timeout, required=False)
        return len(self.online(self.nodes)) == len(self.nodes)

    def online(self, sites: Iterable[str]) -> list[str]:
        nodes = set(self.grid.get_node_ids())
        return [site for site in sites if self.nodes[site] in nodes]

    def wait(self, timeout: float, required: bool) -> None:
        """A new run needs every site. One that resumes goes on without the absent."""
        started, told = time.monotonic(), False
        expected = {site for site, node in self.nodes.items() if node}
        while absent := sorted(expected.difference(self.online(expected))):
            if not told and time.monotonic() - started > _PATIENT_SECONDS:
                log.info("waiting for these sites to connect: %s", listing(absent))
                told = True
            if time.monotonic() - started > timeout:
                if not required:
                    return
                raise RunError(
                    f"these sites did not connect within site-timeout ({timeout:g} s): "
                    f"{listing(absent)}.\n"
                    "Start them, or revoke them with `fl-sim provision`."
                )
            time.sleep(0.5)


def warm_workers(grid: Grid) -> None:
    """Any failure shows again when they are first asked to work."""
    messages = [greeting(node, _START_SECONDS, warm=True) for node in _worker_nodes(grid)]
    collect(grid, messages, _START_SECONDS, 0.01, until_error=True)


def _worker_nodes(grid: Grid) -> list[int]:
    """The ServerApp can start before any node has registered."""
    deadline = time.monotonic() + _NODE_WAIT_SECONDS
    while not (nodes := sorted(grid.get_node_ids())):
        if time.monotonic() > deadline:
            raise EngineError("no simulated node started.")
        time.sleep(0.05)
    return nodes


def _largest_first(costs: dict[str, int]) -> list[str]:
    return sorted(costs, key=lambda client: -costs[client])


def collect(
    grid: Grid,
    messages: Iterable[Message],
    timeout: float,
    pause: float,
    until_error: bool,
    bell: Path | None = None,
) -> tuple[list[Message], bool]:
    """The replies, and whether time ran out. Flower's loop is slower and never stops early."""
    outgoing = list(messages)
    waiting = set(grid.push_messages(outgoing)) if outgoing else set()
    if bell:
        with suppress(OSError):  # the proxy also asks unbidden, though less often
            bell.touch()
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
