"""The same strategy and ClientApp in this process, for debuggers, notebooks and fast tests."""

from collections.abc import Iterable

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from fl_sim.clients.app import app
from fl_sim.clients.runtime import cool_down
from fl_sim.engines.base import Engine
from fl_sim.messages import make_message
from fl_sim.models.devices import borrowed_process
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.progress import Progress
from fl_sim.runs.rounds import play_out
from fl_sim.server.transports import Workers

_NODE = 2  # Flower keeps 1 for the SuperLink


class InlineGrid(Grid):
    """One node, which answers a message when its reply is asked for."""

    def __init__(self) -> None:
        self._run = Run.create_empty(0)
        self._waiting: dict[str, Message] = {}
        self._pushed = 0

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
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
            identifiers.append(str(self._pushed))
            message.metadata.__dict__["_message_id"] = identifiers[-1]  # as Flower's own grids do
            message.metadata.ttl = float("inf")  # a person at a breakpoint is not a hung worker
            self._waiting[identifiers[-1]] = message
        return identifiers

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        context = Context(self._run.run_id, _NODE, {}, RecordDict(), {})
        return [app(self._waiting.pop(identifier), context) for identifier in message_ids]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))


class InlineEngine(Engine):
    def run(self, folder: RunFolder, progress: Progress) -> None:
        with borrowed_process():
            play_out(folder, Workers(InlineGrid(), folder.path, folder.exchange), progress.show)

    def close(self) -> None:
        cool_down()
