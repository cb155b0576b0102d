"""What a round asks of the clients and what it gets back, in terms that know no transport."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from fl_sim.io.tensors import Tensors
from fl_sim.protocol.messages import ClientResult
from fl_sim.protocol.plan import RoundInfo
from fl_sim.server.state import State

SILENT = "it did not answer in time"

LoadUpload = Callable[[str], Tensors]
"""A function from a client's name to the tensors that it uploaded."""


@dataclass(frozen=True)
class Request:
    kind: Literal["train", "evaluate", "finish"]
    state: State
    round_info: RoundInfo
    costs: dict[str, int]
    """The clients to ask, each with the number of images that it will go through."""
    own_splits: tuple[str, ...] = ()
    """Those of its own images on which the server does the same."""
    then: "Request | None" = None
    """The call that follows if this one succeeds, from the same tensors. It may go along."""
    warnings: tuple[str, ...] = ()
    """Those about the result, once the run is over."""


@dataclass
class Responses:
    upload: LoadUpload
    """Opens a client's tensors anew each time, so that only a few need be held at once."""
    reports: dict[str, ClientResult] = field(default_factory=dict)
    """One for each party that was asked, in name order. One that failed has an `error`."""
    bytes_down: int = 0
    absent: tuple[str, ...] = ()
    """Those that failed by giving no report at all."""

    def succeeded(self) -> dict[str, ClientResult]:
        return {name: report for name, report in self.reports.items() if not report.error}

    def failures(self) -> dict[str, str]:
        return {name: report.error for name, report in self.reports.items() if report.error}


Exchange = Callable[[Request], Responses]
