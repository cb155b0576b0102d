"""An engine that runs the ClientApp in this process, for debuggers, notebooks and fast tests."""

from collections.abc import Iterable
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid

from fl_sim.client.app import app
from fl_sim.client.runtime import drop_cached_runner
from fl_sim.engines.base import Engine, Handler, Json, OnEvent
from fl_sim.models.devices import preserve_torch_state
from fl_sim.protocol.messages import detached_message, make_message

_NODE = 2  # Flower keeps 1 for the SuperLink


class InlineGrid(Grid):
    """A Grid of one node, which handles a message when its reply is pulled."""

    is_inline = True

    def __init__(self) -> None:
        self._run: Any = None
        self._waiting: dict[str, Message] = {}
        self._pushed = 0

    def set_run(self, run: Any) -> None:
        self._run = run

    @property
    def run(self) -> Any:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return make_message(content, dst_node_id, message_type, ttl or float("inf"))

    def get_node_ids(self) -> list[int]:
        return [_NODE]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        identifiers = []
        for message in messages:
            self._pushed += 1
            identifier = str(self._pushed)
            identifiers.append(identifier)
            node, kind = message.metadata.dst_node_id, message.metadata.message_type
            # It never expires: a person at a breakpoint is not a hung worker.
            self._waiting[identifier] = detached_message(
                message.content, node, kind, float("inf"), identifier
            )
        return identifiers

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        context = Context(0, _NODE, {}, RecordDict(), {})
        return [app(self._waiting.pop(identifier), context) for identifier in message_ids]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))


class InlineEngine(Engine):
    def __init__(self, handle: Handler) -> None:
        self._handle = handle

    def ask(self, request: Json, on_event: OnEvent) -> Any:
        with preserve_torch_state():
            return self._handle(InlineGrid(), request, on_event)

    def close(self) -> None:
        drop_cached_runner()
