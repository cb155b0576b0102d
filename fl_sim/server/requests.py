"""What a round asks of the clients and what it gets back, whatever the transport."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from fl_sim.io.tensors import Tensors
from fl_sim.protocol.messages import ClientResult
from fl_sim.protocol.plan import RoundInfo
from fl_sim.server.state import State

TIMED_OUT = "it did not answer in time"

LoadUpload = Callable[[str], Tensors]
"""A function from a client's name to the tensors that it uploaded."""


@dataclass(frozen=True)
class Request:
    """One step of a round, which the server asks of some clients."""

    kind: Literal["train", "evaluate", "finish"]
    state: State
    round_info: RoundInfo
    workloads: dict[str, int]
    """The clients to ask, each with the number of images that it will go through."""
    server_splits: tuple[str, ...] = ()
    """The splits of its own images on which the server does the same step."""
    next_request: "Request | None" = None
    """The request that follows if this one succeeds. A transport may send the two together."""
    warnings: tuple[str, ...] = ()
    """The warnings about the run's result, which go out with `finish`."""
    work: dict[str, float] = field(default_factory=dict)
    """The share of its usual steps that a client takes, where that is not all of them."""


@dataclass
class Responses:
    """The answers to one request."""

    upload: LoadUpload
    """It opens a client's tensors anew each time, so that only a few need be held at once."""
    results: dict[str, ClientResult] = field(default_factory=dict)
    """The result of each party that was asked, in name order. One that failed has an `error`."""
    bytes_down: int = 0
    absent: tuple[str, ...] = ()
    """The clients that failed by sending no result at all."""

    def succeeded(self) -> dict[str, ClientResult]:
        return {name: result for name, result in self.results.items() if not result.error}

    def failures(self) -> dict[str, str]:
        return {name: result.error for name, result in self.results.items() if result.error}


Exchange = Callable[[Request], Responses]
"""A function that puts a request to the clients, and waits for their answers."""
