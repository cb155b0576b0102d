"""The strategy behind every method: it knows tensors' roles and phases, and no method."""

import logging
import math
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fl_sim.basics.cores import on_all_cores
from fl_sim.basics.errors import MachineError, RunError
from fl_sim.basics.tensor_files import Tensors, byte_count
from fl_sim.messages import (
    Report,
    Task,
    Wire,
    check_tensors,
    read_reports,
    read_upload,
    task_message,
)
from fl_sim.plan import SERVER, Evaluation, Plan, Turn
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.summary import accuracy_figures
from fl_sim.strategies.averaging import weighted_mean
from fl_sim.strategies.rosters import Roster, Seats, SiteRoster

if TYPE_CHECKING:
    from fl_sim.strategies.server_work import ServerWork

_SILENT = "it did not answer in time"


@dataclass
class Ledger:
    """What happened in one round."""

    trained: list[str] = field(default_factory=list)
    train_loss: float | None = None
    bytes_up: int = 0
    bytes_down: int = 0
    peak_memory: int = 0
    repeatable: bool = True
    left_out: dict[str, str] = field(default_factory=dict)
    evaluations: dict[str, Evaluation] = field(default_factory=dict)


class FederatedStrategy(Strategy):
    def __init__(
        self, plan: Plan, folder: RunFolder, wire: Wire, roster: Roster, versions: dict[str, int]
    ) -> None:
        self._plan = plan
        self._folder = folder
        self._wire = wire
        self._roster = roster
        self._versions = dict(versions)
        self._ledger = Ledger()
        self._shared: Tensors = {}
        self._asked: dict[str, set[int]] = {}  # the nodes that may answer for each client

    def summary(self) -> None:
        plan = self._plan
        counts = (
            plan.settings.method,
            plan.clients_per_round,
            len(plan.holdings),
            len(plan.names("shared")),
        )
        logging.getLogger("flwr").info(
            "\t└──> %s: %d of %d clients a round, %d shared tensors", *counts
        )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._ledger = Ledger()
        costs = {
            name: self._plan.holdings[name].n_train for name in self._plan.sample(server_round)
        }
        return self._ask("train", server_round, arrays, costs, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        if self._plan.phase_at(server_round)[0].on_server:
            trained, loss = self._server_work.train(self._turn(server_round), self._shared)
        else:
            trained, loss = self._average(server_round, replies)
        self._ledger.train_loss = loss
        return self._wire.pack({**self._shared, **trained}), MetricRecord({"train_loss": loss})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        # A site that has just cost this round a timeout is not waited for a second time.
        costs = {
            name: held.n_test + held.n_val
            for name, held in self._plan.holdings.items()
            if self._ledger.left_out.get(name) != _SILENT
        }
        return self._ask("evaluate", server_round, arrays, costs, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        answers = self._answers(replies)
        evaluations = {
            name: report.evaluation for name, (report, _) in answers.items() if report.evaluation
        }
        self._require_quorum(server_round, len(evaluations), "were evaluated")
        if splits := self._server_splits(server_round):
            evaluations[SERVER] = self._server_work.evaluate(
                self._turn(server_round), self._shared, splits
            )
        self._ledger.evaluations = evaluations
        figures = accuracy_figures(evaluations)
        if target := evaluations.get(SERVER, Evaluation()).test:
            figures["target_accuracy"] = target.accuracy
        return MetricRecord({key: value for key, value in figures.items() if value is not None})

    def _turn(self, server_round: int) -> Turn:
        phase = self._plan.phase_at(server_round)[0]
        return Turn(round=server_round, phase=phase.name, final=server_round == self._plan.rounds)

    def _task(
        self, kind: str, clients: Iterable[str], turn: Turn | None = None, queue: str = ""
    ) -> Task:
        fields: dict[str, Any] = {
            "kind": kind,
            "turn": turn,
            "wire": self._wire.kind,
            "queue": queue,
        }
        if isinstance(self._roster, SiteRoster):
            fields["job"] = self._plan.job.portable()
        else:
            fields |= {"job": self._plan.job, "folder": str(self._folder.path)}
        return Task(
            **fields,
            versions={name: self._versions.get(name, 0) for name in clients},
        )

    def _messages(
        self, kind: str, seats: Seats, turn: Turn | None = None, arrays: ArrayRecord | None = None
    ) -> list[Message]:
        served = [client for _, clients in seats for client in clients]
        queue = uuid.uuid4().hex if len(served) > len(set(served)) else ""
        return [
            task_message(self._task(kind, clients, turn, queue), arrays, node)
            for node, clients in seats
        ]

    def _ask(
        self, kind: str, server_round: int, arrays: ArrayRecord, costs: dict[str, int], grid: Grid
    ) -> list[Message]:
        self._shared = self._wire.unpack(arrays)
        self._asked = {client: set() for client in costs}
        receives, turn = self._plan.phase_at(server_round)[0].receives, self._turn(server_round)
        audiences: dict[tuple[str, ...] | None, dict[str, int]] = {}
        for client, cost in costs.items():
            audiences.setdefault(receives.get(client), {})[client] = cost
        messages: list[Message] = []
        for names, audience in audiences.items():
            tensors = (
                self._shared if names is None else {name: self._shared[name] for name in names}
            )
            packed = arrays if names is None else self._wire.pack(tensors)
            seats = self._roster.seat(audience, grid, first=len(messages))
            messages += self._messages(kind, seats, turn, packed)
            for node, clients in seats:
                for client in clients:
                    self._asked[client].add(node)
            reached = sum(bool(self._asked[client]) for client in audience)
            self._ledger.bytes_down += reached * byte_count(tensors)
        return messages

    def _answers(self, replies: Iterable[Message]) -> dict[str, tuple[Report, Message]]:
        """The good reports of the clients that were asked. The others are entered as left out."""
        answers = {}
        problems = {
            client: _SILENT if nodes else "it is offline" for client, nodes in self._asked.items()
        }
        for reply in replies:
            node = reply.metadata.src_node_id
            try:
                if reply.has_error():
                    raise ValueError(str(reply.error.reason)[:500])
                reports = read_reports(reply)
            except (KeyError, ValueError) as error:
                problems |= {
                    name: f"it failed: {error}" for name in problems if node in self._asked[name]
                }
                continue
            for report in reports:
                if node not in self._asked.get(report.client, ()):
                    continue  # a site cannot speak for another
                if report.machine_fault and not isinstance(self._roster, SiteRoster):
                    raise MachineError(report.error)
                if report.error:
                    problems[report.client] = report.error
                else:
                    answers[report.client] = (report, reply)
                    self._ledger.repeatable &= report.repeatable
        self._ledger.left_out = {
            n: p for n, p in problems.items() if n not in answers
        } | self._ledger.left_out
        return dict(sorted(answers.items()))

    def _average(self, server_round: int, replies: Iterable[Message]) -> tuple[Tensors, float]:
        plan, ledger = self._plan, self._ledger
        sends, everything = plan.phase_at(server_round)[0].sends, plan.names("shared")
        answers = self._answers(replies)

        def load(client: str) -> Tensors:
            return self._wire.unpack(read_upload(answers[client][1], client))

        def checked_bytes(client: str) -> int | None:
            try:
                check_tensors(tensors := load(client), sends.get(client, everything), plan.tensors)
            except (KeyError, ValueError) as error:
                ledger.left_out[client] = str(error)[:500]
                return None
            return byte_count(tensors)

        checked = zip(answers, on_all_cores(checked_bytes, answers), strict=True)
        sizes = {client: size for client, size in checked if size is not None}
        self._require_quorum(server_round, len(sizes), "trained")
        reports = {client: answers[client][0] for client in sizes}
        weights = {client: plan.holdings[client].n_train for client in sizes}
        self._versions |= dict.fromkeys(sizes, server_round)
        ledger.trained, ledger.bytes_up = list(sizes), sum(sizes.values())
        ledger.peak_memory = max(report.peak_memory for report in reports.values())
        loss = sum((report.loss or 0.0) * weights[client] for client, report in reports.items())
        sent = {client: sends.get(client, everything) for client in sizes}
        return weighted_mean(sent, weights, load), loss / sum(weights.values())

    def _require_quorum(self, server_round: int, successes: int, verb: str) -> None:
        needed = max(1, math.ceil(round(self._plan.settings.quorum * len(self._asked), 9)))
        if successes < needed:
            reasons = "".join(
                f"  {n}: {why}\n" for n, why in sorted(self._ledger.left_out.items())[:5]
            )
            raise RunError(
                f"in round {server_round}, {successes} of {len(self._asked)} clients {verb}, "
                f"below the quorum of {needed}:\n"
                f"{reasons}The same command resumes from the last committed round."
            )

    def _server_splits(self, server_round: int) -> list[str]:
        """The target is seen once, at the end, and only by a model that needs no client."""
        plan = self._plan
        validates = plan.phase_at(server_round)[0].on_server and plan.server.n_val
        tests = server_round == plan.rounds and plan.server.n_test and not plan.names("private")
        return ["val"] * bool(validates) + ["test"] * bool(tests)

    @cached_property
    def _server_work(self) -> "ServerWork":
        # Most runs' servers never load PyTorch.
        from fl_sim.strategies.server_work import ServerWork

        return ServerWork(self._plan, self._folder)
