"""The interface of an engine, which runs the server's code on a Flower Grid."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flwr.serverapp import Grid

Json = dict[str, Any]
OnEvent = Callable[[Json], None]
Handler = Callable[["Grid", Json, OnEvent], Any]
"""The server's code, which answers a request on a Grid and reports events as it goes."""


class Engine(ABC):
    """A backend that starts once, and then runs the handler for one request after another."""

    @abstractmethod
    def ask(self, request: Json, on_event: OnEvent) -> Any:
        """Return the handler's answer, or raise its InputError or RunError here."""

    @abstractmethod
    def close(self) -> None:
        """End all of the engine's processes."""

    def log_text(self) -> str:
        return ""


class EngineSlot:
    """Holds one engine at a time, and keeps it for as long as later runs can use it."""

    def __init__(self) -> None:
        self._engine: Engine | None = None

    def engine(self, suits: Callable[[Engine], bool], start: Callable[[], Engine]) -> Engine:
        """Return the present engine if it `suits`, or else close it and `start` another."""
        if self._engine is None or not suits(self._engine):
            self.close()
            self._engine = start()
        return self._engine

    def close(self) -> None:
        if self._engine:
            self._engine.close()
        self._engine = None
