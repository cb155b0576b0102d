"""From a round's call to Flower's messages, and from their replies to its answers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.app import ArrayRecord, Message

from fl_sim.io.tensors import Tensors, byte_count
from fl_sim.protocol.messages import (
    Report,
    add_task,
    read_reports,
    read_upload,
    reason_of,
    task_message,
)
from fl_sim.protocol.plan import SERVER
from fl_sim.server.calls import SILENT, Answers, Call
from fl_sim.server.transports import Transport

if TYPE_CHECKING:
    from fl_sim.server.local_training import OwnWork


@dataclass
class Outgoing:
    call: Call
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
        self._own_work: OwnWork | None = None
        self._early: tuple[Outgoing, list[Message]] | None = None

    def __call__(self, call: Call) -> Answers:
        early, self._early = self._early, None
        if early and _is_same(early[0].call, call):
            return self.read(*early)
        outgoing = self.address(call)
        ahead = self.address(call.then) if call.then and self.transport.joins_calls else None
        messages = _joined(outgoing, ahead) if ahead else outgoing.messages
        replies = self.transport.deliver(messages, call.state.plan.settings.round_timeout)
        if ahead:
            self._early = replace(ahead, messages=[]), replies
        return self.read(outgoing, replies)

    def address(self, call: Call, config: Mapping[str, Any] | None = None) -> Outgoing:
        plan, checkpoint = call.state.plan, call.state.checkpoint
        outgoing = Outgoing(call, {client: set() for client in call.costs})
        for tensors, arrays, costs in self._audiences(call):
            for seat in self.transport.seat(costs, first=len(outgoing.messages)):
                kept = {
                    name: [pin.versions.get(name, 0) for pin in checkpoint.pins.values()]
                    for name in seat.clients
                    if checkpoint.pins and call.kind != "evaluate"
                }
                versions = {name: checkpoint.versions.get(name, 0) for name in seat.clients}
                task = self.transport.task(
                    plan.job,
                    kind=call.kind,
                    turn=call.turn,
                    versions=versions,
                    kept=kept,
                    queue=seat.queue,
                    warnings=call.warnings,
                )
                outgoing.messages.append(task_message(task, arrays, seat.node, config=config))
                for client in seat.clients:
                    outgoing.nodes[client].add(seat.node)
            outgoing.bytes_down += byte_count(tensors) * sum(bool(outgoing.nodes[c]) for c in costs)
        return outgoing

    def read(self, outgoing: Outgoing, replies: Iterable[Message]) -> Answers:
        asked = outgoing.nodes
        reports = {
            client: Report(client=client, error=SILENT if nodes else "it is offline")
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
        if outgoing.call.own_splits:
            reports[SERVER], own = self._work_on_own_images(outgoing.call)

        def upload(name: str) -> Tensors:
            wire = self.transport.wire
            return own if name == SERVER else wire.unpack(read_upload(carriers[name], name))

        return Answers(upload, reports, outgoing.bytes_down, tuple(sorted(asked.keys() - heard)))

    def _audiences(self, call: Call) -> list[tuple[Tensors, ArrayRecord | None, dict[str, int]]]:
        """The clients that receive the same tensors, with those tensors."""
        if call.kind == "finish":
            return [({}, None, call.costs)]
        shared, wire = call.state.shared, self.transport.wire
        if not self._packed or self._packed[0] is not shared:  # evaluated, then trained from
            self._packed = shared, wire.pack(shared)
        wire.keep_only(self._packed[1])
        receives = call.state.plan.phase_at(call.turn.round)[0].receives
        audiences: dict[tuple[str, ...] | None, dict[str, int]] = {}
        for client, cost in call.costs.items():
            audiences.setdefault(receives.get(client), {})[client] = cost
        return [
            (*self._packed, costs)
            if names is None
            else (some := {name: shared[name] for name in names}, wire.pack(some), costs)
            for names, costs in audiences.items()
        ]

    def _work_on_own_images(self, call: Call) -> tuple[Report, Tensors]:
        from fl_sim.server.local_training import OwnWork  # most runs' servers never load PyTorch

        self._own_work = self._own_work or OwnWork(call.state.plan, self._split_file)
        return self._own_work.answer(call)


def _is_same(one: Call, other: Call) -> bool:
    alike = (one.kind, one.turn, one.costs) == (other.kind, other.turn, other.costs)
    return alike and one.state.shared is other.state.shared


def _joined(first: Outgoing, then: Outgoing) -> list[Message]:
    """One message for each node."""
    messages = {message.metadata.dst_node_id: message for message in first.messages}
    for message in then.messages:
        node = message.metadata.dst_node_id
        if (carrier := messages.setdefault(node, message)) is not message:
            add_task(carrier, message)
            then.passengers.add(node)
    return list(messages.values())


def _reports_in(reply: Message, asked: dict[str, set[int]], of_next_task: bool) -> list[Report]:
    try:
        if reply.has_error():
            raise ValueError(reason_of(reply))
        return read_reports(reply, of_next_task)
    except (KeyError, ValueError) as error:
        return [Report(client=name, error=f"it failed: {str(error)[:500]}") for name in asked]
