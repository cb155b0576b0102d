"""Turning a round's requests into Flower's messages, and their replies into responses."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from flwr.app import ArrayRecord, Message

from fl_sim.io.tensors import Tensors, byte_count
from fl_sim.protocol.messages import (
    ClientResult,
    Instruction,
    add_instruction,
    instruction_message,
    read_results,
    read_upload,
    reason_of,
)
from fl_sim.protocol.plan import SERVER
from fl_sim.server.requests import TIMED_OUT, Request, Responses
from fl_sim.server.transports import Assignment, Transport

if TYPE_CHECKING:
    from fl_sim.server.local_training import ServerTrainer


@dataclass
class Outgoing:
    """The messages of one request, and what is needed to read their replies."""

    request: Request
    nodes: dict[str, set[int]]
    """The nodes that may answer for each client."""
    messages: list[Message] = field(default_factory=list)
    bytes_down: int = 0
    joined_nodes: set[int] = field(default_factory=set)
    """The nodes that got this request inside the message of the request before it."""


class _Recipients(NamedTuple):
    """Clients that receive the same tensors."""

    workloads: dict[str, int]
    tensors: Tensors
    arrays: ArrayRecord | None


class MessageExchange:
    """The `Exchange` that reaches the clients through a transport."""

    def __init__(self, transport: Transport, split_file: Path) -> None:
        self.transport = transport
        self._split_file = split_file
        self._packed: tuple[Tensors, ArrayRecord] | None = None
        self._server_trainer: ServerTrainer | None = None
        self._prefetched: tuple[Outgoing, list[Message]] | None = None

    def __call__(self, request: Request) -> Responses:
        prefetched = self._prefetched
        self._prefetched = None
        if prefetched and _is_same(prefetched[0].request, request):
            return self.read(*prefetched)

        outgoing = self.prepare(request)
        timeout = request.state.plan.settings.round_timeout
        if request.next_request and self.transport.joins_requests:
            following = self.prepare(request.next_request)
            replies = self.transport.deliver(_join_messages(outgoing, following), timeout)
            self._prefetched = replace(following, messages=[]), replies
        else:
            replies = self.transport.deliver(outgoing.messages, timeout)
        return self.read(outgoing, replies)

    def prepare(self, request: Request, config: Mapping[str, Any] | None = None) -> Outgoing:
        """Build a request's messages. `config` is that of a user's own Flower loop."""
        outgoing = Outgoing(request, {client: set() for client in request.workloads})
        for workloads, tensors, arrays in self._recipients(request):
            for assignment in self.transport.assign(workloads, first=len(outgoing.messages)):
                instruction = self._instruction(request, assignment)
                message = instruction_message(instruction, arrays, assignment.node, config=config)
                outgoing.messages.append(message)
                for client in assignment.clients:
                    outgoing.nodes[client].add(assignment.node)
            reached = [client for client in workloads if outgoing.nodes[client]]
            outgoing.bytes_down += byte_count(tensors) * len(reached)
        return outgoing

    def read(self, outgoing: Outgoing, replies: Iterable[Message]) -> Responses:
        """Read the replies to a request. Every client that was asked gets a result."""
        asked = outgoing.nodes
        results = {
            client: ClientResult(client=client, error=TIMED_OUT if nodes else "it is offline")
            for client, nodes in sorted(asked.items())
        }
        successful_replies: dict[str, Message] = {}
        answered = set()
        for reply in replies:
            node = reply.metadata.src_node_id
            for result in _results_in(reply, asked, node in outgoing.joined_nodes):
                client = result.client
                # A site cannot speak for another.
                if node not in asked.get(client, ()) or client in successful_replies:
                    continue
                self.transport.check_result(result)
                results[client] = result
                if not reply.has_error():
                    answered.add(client)
                if not result.error:
                    successful_replies[client] = reply

        server_upload: Tensors = {}
        if outgoing.request.server_splits:
            results[SERVER], server_upload = self._run_on_server(outgoing.request)

        def upload(name: str) -> Tensors:
            if name == SERVER:
                return server_upload
            return self.transport.wire.unpack(read_upload(successful_replies[name], name))

        absent = tuple(sorted(asked.keys() - answered))
        return Responses(upload, results, outgoing.bytes_down, absent)

    def _instruction(self, request: Request, assignment: Assignment) -> Instruction:
        checkpoint = request.state.checkpoint
        retained = checkpoint.retained.values()
        kept = {}
        if retained and request.kind != "evaluate":
            for client in assignment.clients:
                kept[client] = [earlier.versions.get(client, 0) for earlier in retained]
        return self.transport.instruction(
            request.state.plan.job,
            kind=request.kind,
            round_info=request.round_info,
            versions={client: checkpoint.versions.get(client, 0) for client in assignment.clients},
            kept=kept,
            work={
                name: share for name, share in request.work.items() if name in assignment.clients
            },
            queue=assignment.queue,
            warnings=request.warnings,
        )

    def _recipients(self, request: Request) -> Iterator[_Recipients]:
        """Group the request's clients by the tensors that they receive."""
        if request.kind == "finish":
            yield _Recipients(request.workloads, {}, None)
            return
        shared = request.state.shared
        wire = self.transport.wire
        # The tensors that were just evaluated are trained from next, so they are packed once.
        if not self._packed or self._packed[0] is not shared:
            self._packed = shared, wire.pack(shared)
        wire.keep_only(self._packed[1])

        phase, _ = request.state.plan.phase_at(request.round_info.round)
        by_names: dict[tuple[str, ...] | None, dict[str, int]] = {}
        for client, workload in request.workloads.items():
            names = phase.receives.get(client)
            if client in request.state.checkpoint.model_versions:
                own = request.state.shared_for(client)
                tensors = {name: own[name] for name in (shared if names is None else names)}
                yield _Recipients({client: workload}, tensors, wire.pack(tensors))
            else:
                by_names.setdefault(names, {})[client] = workload
        for names, workloads in by_names.items():
            if names is None:
                yield _Recipients(workloads, *self._packed)
            else:
                tensors = {name: shared[name] for name in names}
                yield _Recipients(workloads, tensors, wire.pack(tensors))

    def _run_on_server(self, request: Request) -> tuple[ClientResult, Tensors]:
        from fl_sim.server.local_training import ServerTrainer  # most servers never load PyTorch

        if self._server_trainer is None:
            self._server_trainer = ServerTrainer(request.state.plan, self._split_file)
        return self._server_trainer.answer(request)


def _is_same(first: Request, second: Request) -> bool:
    return (
        first.kind == second.kind
        and first.round_info == second.round_info
        and first.workloads == second.workloads
        and first.state.shared is second.state.shared
    )


def _join_messages(first: Outgoing, following: Outgoing) -> list[Message]:
    """Merge two requests' messages, so that each node gets one."""
    by_node = {message.metadata.dst_node_id: message for message in first.messages}
    for message in following.messages:
        node = message.metadata.dst_node_id
        if node in by_node:
            add_instruction(by_node[node], message)
            following.joined_nodes.add(node)
        else:
            by_node[node] = message
    return list(by_node.values())


def _results_in(
    reply: Message, clients: Iterable[str], of_next_instruction: bool
) -> list[ClientResult]:
    """Read a reply's results. If it is an error or unreadable, every client gets a failure."""
    try:
        if reply.has_error():
            raise ValueError(reason_of(reply))
        return read_results(reply, of_next_instruction)
    except (KeyError, ValueError) as error:
        reason = f"it failed: {str(error)[:500]}"
        return [ClientResult(client=name, error=reason) for name in clients]
