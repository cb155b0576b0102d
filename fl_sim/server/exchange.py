"""From a round's call to Flower's messages, and from their replies to its answers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.app import ArrayRecord, Message

from fl_sim.io.tensors import Tensors, byte_count
from fl_sim.protocol.messages import (
    ClientResult,
    add_instruction,
    instruction_message,
    read_results,
    read_upload,
    reason_of,
)
from fl_sim.protocol.plan import SERVER
from fl_sim.server.requests import SILENT, Request, Responses
from fl_sim.server.transports import Transport

if TYPE_CHECKING:
    from fl_sim.server.local_training import ServerWork


@dataclass
class Outgoing:
    request: Request
    nodes: dict[str, set[int]]
    """Those that may answer for each client."""
    messages: list[Message] = field(default_factory=list)
    bytes_down: int = 0
    passengers: set[int] = field(default_factory=set)
    """The nodes to which it went in another call's message."""


class MessageExchange:
    def __init__(self, transport: Transport, split_file: Path) -> None:
        self.transport = transport
        self._split_file = split_file
        self._packed: tuple[Tensors, ArrayRecord] | None = None
        self._own_work: ServerWork | None = None
        self._early: tuple[Outgoing, list[Message]] | None = None

    def __call__(self, request: Request) -> Responses:
        early, self._early = self._early, None
        if early and _is_same(early[0].request, request):
            return self.read(*early)
        outgoing = self.address(request)
        ahead = (
            self.address(request.then) if request.then and self.transport.joins_requests else None
        )
        messages = _joined(outgoing, ahead) if ahead else outgoing.messages
        replies = self.transport.deliver(messages, request.state.plan.settings.round_timeout)
        if ahead:
            self._early = replace(ahead, messages=[]), replies
        return self.read(outgoing, replies)

    def address(self, request: Request, config: Mapping[str, Any] | None = None) -> Outgoing:
        plan, checkpoint = request.state.plan, request.state.checkpoint
        outgoing = Outgoing(request, {client: set() for client in request.costs})
        for tensors, arrays, costs in self._audiences(request):
            for seat in self.transport.seat(costs, first=len(outgoing.messages)):
                kept = {
                    name: [retain.versions.get(name, 0) for retain in checkpoint.retained.values()]
                    for name in seat.clients
                    if checkpoint.retained and request.kind != "evaluate"
                }
                versions = {name: checkpoint.versions.get(name, 0) for name in seat.clients}
                instruction = self.transport.instruction(
                    plan.job,
                    kind=request.kind,
                    round_info=request.round_info,
                    versions=versions,
                    kept=kept,
                    queue=seat.queue,
                    warnings=request.warnings,
                )
                outgoing.messages.append(
                    instruction_message(instruction, arrays, seat.node, config=config)
                )
                for client in seat.clients:
                    outgoing.nodes[client].add(seat.node)
            outgoing.bytes_down += byte_count(tensors) * sum(bool(outgoing.nodes[c]) for c in costs)
        return outgoing

    def read(self, outgoing: Outgoing, replies: Iterable[Message]) -> Responses:
        asked = outgoing.nodes
        reports = {
            client: ClientResult(client=client, error=SILENT if nodes else "it is offline")
            for client, nodes in sorted(asked.items())
        }
        carriers: dict[str, Message] = {}
        heard = set()
        for reply in replies:
            node = reply.metadata.src_node_id
            for report in _reports_in(reply, asked, node in outgoing.passengers):
                # A site cannot speak for another.
                if node in asked.get(report.client, ()) and report.client not in carriers:
                    self.transport.vet(report)
                    reports[report.client] = report
                    if not reply.has_error():
                        heard.add(report.client)
                    if not report.error:
                        carriers[report.client] = reply
        own: Tensors = {}
        if outgoing.request.own_splits:
            reports[SERVER], own = self._work_on_own_images(outgoing.request)

        def upload(name: str) -> Tensors:
            wire = self.transport.wire
            return own if name == SERVER else wire.unpack(read_upload(carriers[name], name))

        return Responses(upload, reports, outgoing.bytes_down, tuple(sorted(asked.keys() - heard)))

    def _audiences(
        self, request: Request
    ) -> list[tuple[Tensors, ArrayRecord | None, dict[str, int]]]:
        """The clients that receive the same tensors, with those tensors."""
        if request.kind == "finish":
            return [({}, None, request.costs)]
        shared, wire = request.state.shared, self.transport.wire
        if not self._packed or self._packed[0] is not shared:  # evaluated, then trained from
            self._packed = shared, wire.pack(shared)
        wire.keep_only(self._packed[1])
        receives = request.state.plan.phase_at(request.round_info.round)[0].receives
        audiences: dict[tuple[str, ...] | None, dict[str, int]] = {}
        for client, cost in request.costs.items():
            audiences.setdefault(receives.get(client), {})[client] = cost
        return [
            (*self._packed, costs)
            if names is None
            else (some := {name: shared[name] for name in names}, wire.pack(some), costs)
            for names, costs in audiences.items()
        ]

    def _work_on_own_images(self, request: Request) -> tuple[ClientResult, Tensors]:
        from fl_sim.server.local_training import ServerWork  # most runs' servers never load PyTorch

        self._own_work = self._own_work or ServerWork(request.state.plan, self._split_file)
        return self._own_work.answer(request)


def _is_same(one: Request, other: Request) -> bool:
    alike = (one.kind, one.round_info, one.costs) == (other.kind, other.round_info, other.costs)
    return alike and one.state.shared is other.state.shared


def _joined(first: Outgoing, then: Outgoing) -> list[Message]:
    """One message for each node."""
    messages = {message.metadata.dst_node_id: message for message in first.messages}
    for message in then.messages:
        node = message.metadata.dst_node_id
        if (carrier := messages.setdefault(node, message)) is not message:
            add_instruction(carrier, message)
            then.passengers.add(node)
    return list(messages.values())


def _reports_in(
    reply: Message, asked: dict[str, set[int]], of_next_instruction: bool
) -> list[ClientResult]:
    try:
        if reply.has_error():
            raise ValueError(reason_of(reply))
        return read_results(reply, of_next_instruction)
    except (KeyError, ValueError) as error:
        return [ClientResult(client=name, error=f"it failed: {str(error)[:500]}") for name in asked]
