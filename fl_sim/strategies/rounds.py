"""The round loop: train, evaluate, commit. Flower's own starts at round 1 and saves nothing."""

import logging
import shutil
import time
from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid

from fl_sim.basics.errors import RunError
from fl_sim.basics.tensor_files import save_tensors
from fl_sim.messages import FileWire, FlatWire, read_reports, task_message
from fl_sim.plan import SERVER
from fl_sim.runs.folder import Checkpoint, RunFolder
from fl_sim.runs.summary import accuracy_figures, completed
from fl_sim.strategies.federated import FederatedStrategy
from fl_sim.strategies.rosters import Roster, SiteRoster
from fl_sim.strategies.surveys import await_sites

log = logging.getLogger("fl_sim")

_START_SECONDS = 600

OnCommit = Callable[[dict[str, Any]], None]


class CheckpointedStrategy(FederatedStrategy):
    """Takes a run folder from its last committed round to its summary."""

    def __init__(self, folder: RunFolder, roster: Roster) -> None:
        self._checkpoint, shared = folder.read_checkpoint()
        folder.repair_metrics(self._checkpoint)
        wire = FlatWire() if isinstance(roster, SiteRoster) else FileWire(folder.exchange)
        super().__init__(folder.read_plan(), folder, wire, roster, self._checkpoint.versions)
        self._arrays = wire.pack(shared)

    def resume(self, grid: Grid, on_commit: OnCommit | None = None) -> None:
        try:
            self._check_workers(grid)
            for server_round in range(self._checkpoint.round + 1, self._plan.rounds + 1):
                self._arrays = self._play(server_round, grid)
                if on_commit:
                    on_commit(self._checkpoint.record)
            self._finish(grid)
        finally:
            shutil.rmtree(self._folder.exchange, ignore_errors=True)

    def _exchange(self, grid: Grid, messages: Iterable[Message]) -> list[Message]:
        return self._roster.exchange(grid, messages, self._plan.settings.round_timeout)

    def _check_workers(self, grid: Grid) -> None:
        """Each site connects; each simulated worker shows that it sees the run's folders."""
        if isinstance(self._roster, SiteRoster):
            await_sites(
                grid,
                self._roster,
                self._plan.settings.site_timeout,
                required=not self._checkpoint.round,
            )
            return
        task = self._task("check", self._plan.job.clients[:1])
        replies = self._roster.exchange(
            grid,
            [
                task_message(task, None, node, ttl=_START_SECONDS)
                for node in self._roster.nodes(grid)
            ],
            _START_SECONDS,
        )
        reports = [report for reply in replies for report in read_reports(reply)]
        for report in reports:
            if report.error:
                raise RunError(report.error)
        if self._plan.device == "cuda" and all(report.device == "cpu" for report in reports):
            log.warning(
                "this machine's GPU is unused, since Flower gives clients none by default. Add:\n"
                "--federation-config 'num-supernodes=4 client-resources-num-cpus=1 "
                "client-resources-num-gpus=0.25'"
            )

    def _play(self, server_round: int, grid: Grid) -> ArrayRecord:
        started, config = time.monotonic(), ConfigRecord()
        replies = self._exchange(
            grid, self.configure_train(server_round, self._arrays, config, grid)
        )
        arrays, _ = self.aggregate_train(server_round, replies)
        if isinstance(self._wire, FileWire):
            self._wire.keep_only(arrays)
        if self._plan.evaluates(server_round):
            replies = self._exchange(
                grid, self.configure_evaluate(server_round, arrays, config, grid)
            )
            self.aggregate_evaluate(server_round, replies)
        self._checkpoint = Checkpoint(
            round=server_round,
            versions=self._versions,
            record=self._record(server_round, time.monotonic() - started),
            evaluations=self._ledger.evaluations,
            final=server_round == self._plan.rounds,
            peak_memory=max(self._checkpoint.peak_memory, self._ledger.peak_memory),
        )
        self._folder.commit(self._checkpoint, self._wire.unpack(arrays))
        return arrays

    def _record(self, server_round: int, seconds: float) -> dict[str, Any]:
        ledger = self._ledger
        record = {
            "round": server_round,
            "phase": self._plan.phase_at(server_round)[0].name,
            "seconds": round(seconds, 4),
            "trained": ledger.trained,
            "train_loss": ledger.train_loss,
            "bytes_up": ledger.bytes_up,
            "bytes_down": ledger.bytes_down,
            "left_out": dict(sorted(ledger.left_out.items())),
        }
        if not ledger.repeatable:
            record["repeatable"] = False
        if not ledger.evaluations:
            return record
        accuracies = {
            n: one.test.accuracy
            for n, one in ledger.evaluations.items()
            if one.test and n != SERVER
        }
        return record | accuracy_figures(ledger.evaluations) | {"accuracies": accuracies}

    def _finish(self, grid: Grid) -> None:
        """Tell the clients which version is final, so that they drop the others."""
        seats = self._roster.seat(dict.fromkeys(self._plan.holdings, 1), grid)
        self._exchange(grid, self._messages("finish", seats))
        save_tensors(self._folder.shared_file, self._wire.unpack(self._arrays))
        self._folder.write_summary(
            completed(self._plan, self._checkpoint, self._folder.read_metrics())
        )
