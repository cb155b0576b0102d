"""What an engine is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flwr.serverapp import Grid

Json = dict[str, Any]
OnEvent = Callable[[Json], None]
Handler = Callable[["Grid", Json, OnEvent], Any]
"""The server's code: it answers a request on a grid, and tells of events on the way."""


class Engine(ABC):
    """Gives the server's code a grid for one request after another, and starts up only once."""

    @abstractmethod
    def ask(self, request: Json, on_event: OnEvent) -> Any:
        """The handler's answer. Its InputError or RunError is raised here."""

    @abstractmethod
    def close(self) -> None:
        """Leave no process behind."""

    def log_text(self) -> str:
        return ""


class EngineSlot:
    """Holds one engine at a time, for as long as the runs that come can use it."""

    def __init__(self) -> None:
        self._engine: Engine | None = None

    def engine(self, suits: Callable[[Engine], bool], start: Callable[[], Engine]) -> Engine:
        if self._engine is None or not suits(self._engine):
            self.close()
            self._engine = start()
        return self._engine

    def close(self) -> None:
        if self._engine:
            self._engine.close()
        self._engine = None
