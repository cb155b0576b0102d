"""A Flower strategy whose four hooks call the functions of server/round.py."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fl_sim.io.locks import exclusive
from fl_sim.protocol.wires import Wire
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.results.summary import unfinished_summary, write_results
from fl_sim.runs.results.warnings import warnings_about
from fl_sim.server import round as rounds
from fl_sim.server.exchange import MessageExchange, Outgoing
from fl_sim.server.requests import Request, Responses
from fl_sim.server.state import State
from fl_sim.server.summary_metrics import summary_metrics, target_score
from fl_sim.server.transports import Transport, WrappedWorkerTransport
from fl_sim.settings.fields import validate
from fl_sim.settings.files import with_presets
from fl_sim.tasks.registry import task_for
from fl_sim.utils.errors import InputError, RunError
from fl_sim.utils.terminal import show_notes, warn


class Federated(Strategy):
    """A Flower strategy that runs any method, under any aggregator, in your own ServerApp.

    Args:
        equal_weights: If true, every client weighs the same in a mean, in place of its number of
            training images. Flower's differential privacy wrappers size their noise for that.
        grid: The ServerApp's grid, if the clients are SuperNodes that hold their own images.
            Without it, the clients are simulated.
        **settings: The settings of `fl_sim.run`.

    Attributes:
        initial_arrays: The shared tensors' first values, to pass to `start`.
        num_rounds: The rounds of all the method's phases together, to pass to `start`.
        clients_per_round: The number of clients in a round, for a wrapper's `num_sampled_clients`.

    Raises:
        InputError: If a setting or the data is invalid, if `out` already holds a run, or if
            `epsilon`, `secure_aggregation` or `patience` is set. Those need fl-sim's own loop.
    """

    def __init__(
        self, *, equal_weights: bool = False, grid: Grid | None = None, **settings: Any
    ) -> None:
        # These load PyTorch, which importing the strategies should not.
        from fl_sim.runs.execute.resuming import open_run
        from fl_sim.runs.plan.defaults import resolve
        from fl_sim.runs.plan.on_grid import plan_on_grid
        from fl_sim.runs.plan.planning import plan_simulation

        given = with_presets(settings, Path.cwd())
        checked = validate(given)
        if checked.epsilon or checked.secure_aggregation:
            raise InputError(
                "`epsilon` and `secure-aggregation` need fl-sim's own loop: another may repeat, "
                "add or alter rounds. Use `fl-sim run`, `fl_sim.run` or plain `flwr run`."
            )
        self._sites: Transport | None = None
        if grid:
            prepared, self._sites = plan_on_grid(grid, given, Wire())
        else:
            prepared = plan_simulation(resolve(checked))
        plan = prepared.plan.model_copy(update={"own_loop": True, "equal_weights": equal_weights})
        if plan.chooses_round:
            raise InputError(
                "`patience` needs fl-sim's own loop: Flower's cannot be stopped early."
            )
        if plan.has_client_models:
            raise InputError("a model for each client needs fl-sim's own loop: Flower's has one.")
        folder = RunFolder(Path(plan.settings.out))
        if folder.has_progress():
            raise InputError(
                f"{folder.path} holds a run whose state would be overwritten. Choose another `out`."
            )
        with exclusive(folder.path):
            plan = open_run(replace(prepared, plan=plan), folder)
        show_notes(plan.notes)
        warn(plan.warnings)
        self._folder = folder
        self._state = State(plan, prepared.initial)
        self._exchange: MessageExchange | None = None
        self._outgoing: Outgoing | None = None
        self._started = 0.0

        self.initial_arrays: ArrayRecord = Wire().pack(prepared.initial)
        self.num_rounds: int = plan.rounds
        self.clients_per_round: int = plan.clients_per_round

    def start(
        self, grid: Grid, initial_arrays: ArrayRecord, num_rounds: int = 3, *rest: Any, **more: Any
    ) -> Result:
        """Run Flower's loop for `num_rounds` rounds. The arguments are `Strategy.start`'s."""
        self._end_at(num_rounds)
        return super().start(grid, initial_arrays, num_rounds, *rest, **more)

    def summary(self) -> None:
        """Log the method and the numbers of clients, as Flower's strategies do."""
        plan = self._state.plan
        logging.getLogger("flwr").info(
            "\t└──> %s: %d of %d clients a round, %d shared tensors",
            plan.settings.method,
            plan.clients_per_round,
            len(plan.split_sizes),
            len(plan.names("shared")),
        )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Return the messages that ask the round's clients to train from `arrays`."""
        if server_round > self._state.plan.rounds:
            self._end_at(server_round)
        self._started = time.monotonic()
        self._sync_state(server_round - 1, arrays)
        return self._send(rounds.training_request(self._state), config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        """Aggregate the uploads, and return the new shared tensors and the mean training loss.

        Raises:
            RunError: If fewer than `quorum` of the clients trained, or the run diverged.
        """
        self._state = self._apply_step(rounds.after_training, replies)
        loss = self._state.checkpoint.record["train_loss"]
        return Wire().pack(self._state.shared), _metrics(train_loss=loss)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Return the messages that ask every client to evaluate its model, given `arrays`."""
        self._sync_state(server_round, arrays)
        if not server_round:  # a loop of the user's own may score the weights before any training
            self._state = self._state.with_checkpoint(
                record=rounds.next_round(self._state).checkpoint.record
            )
        return self._send(rounds.evaluation_request(self._state), config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        """Commit the round to the run folder, and return its summary metrics.

        Raises:
            RunError: If fewer than `quorum` of the clients were evaluated.
        """
        state = self._apply_step(rounds.after_evaluation, replies)
        self._state = state.with_record(seconds=round(time.monotonic() - self._started, 4))
        self._commit()
        evaluations = state.checkpoint.evaluations
        headline = task_for(state.plan.settings).headline
        target = {headline.target_key: target_score(headline, evaluations)}
        return _metrics(**summary_metrics(headline, evaluations), **target)

    def _sync_state(self, server_round: int, arrays: ArrayRecord) -> None:
        """Follow the user's loop, which may change the weights, skip a round or begin again."""
        state = self._state
        if state.round > server_round:
            state = State(state.plan, {}).with_checkpoint(versions=state.checkpoint.versions)
        while state.round < server_round:
            state = rounds.next_round(state)
        self._state = replace(state, shared=Wire().unpack(arrays))

    def _end_at(self, server_round: int) -> None:
        plan = self._state.plan
        ending = plan.ending_at(server_round)
        if ending and server_round != plan.rounds:
            self._state = replace(self._state, plan=ending)
            self._folder.write_plan(ending)

    def _send(self, request: Request, config: ConfigRecord, grid: Grid) -> list[Message]:
        if not self._exchange or self._exchange.transport.grid is not grid:
            transport = self._sites or WrappedWorkerTransport(grid, self._folder)
            self._exchange = MessageExchange(transport, self._folder.split_file)
        self._outgoing = self._exchange.prepare(request, config)
        return self._outgoing.messages

    def _apply_step(
        self, step: Callable[[State, Responses], State], replies: Iterable[Message]
    ) -> State:
        assert self._exchange and self._outgoing, "Flower configures a round before it aggregates"
        try:
            return step(self._state, self._exchange.read(self._outgoing, replies))
        except RunError as error:
            summary = unfinished_summary(self._state.plan, self._folder, "failed", str(error))
            self._folder.write_summary(summary)
            raise

    def _commit(self) -> None:
        """Commit the round. It waits for evaluation, since only then is a wrapper's noise added."""
        state = self._state
        folder = self._folder
        folder.commit(state)
        folder.repair_metrics(state.checkpoint)
        if state.checkpoint.final:
            if self._sites and self._exchange:
                warnings = warnings_about(state, folder.read_metrics())
                self._exchange(rounds.finishing_request(state, warnings))
            write_results(folder, state)
        else:
            folder.write_summary(unfinished_summary(state.plan, folder, "running"))


def _metrics(**values: float | None) -> MetricRecord:
    return MetricRecord({key: value for key, value in values.items() if value is not None})
