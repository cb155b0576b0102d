"""The loop that plays and commits rounds. Flower's own starts at round 1 and saves nothing."""

import shlex
import shutil
from collections.abc import Callable
from typing import Any

from fl_sim.runs.folder import RunFolder
from fl_sim.runs.results.summary import write_results
from fl_sim.runs.results.warnings import warnings_about
from fl_sim.server.exchange import MessageExchange
from fl_sim.server.receivers import receiver_for
from fl_sim.server.requests import Exchange
from fl_sim.server.round import (
    evaluate_absent_clients,
    evaluate_as_final,
    finishing_request,
    run_round,
)
from fl_sim.server.state import Result, State
from fl_sim.server.stopping import (
    LAST_GOOD,
    DivergedError,
    is_concluded,
    is_over,
    reports_its_last_round,
    without_last_good,
)
from fl_sim.server.transports import Transport
from fl_sim.utils.errors import InputError, RunError

OnCommit = Callable[[dict[str, Any]], None]


def run_rounds(folder: RunFolder, transport: Transport, on_commit: OnCommit | None = None) -> None:
    """Take a run folder from its last committed round to its summary."""
    state = folder.read_state()
    exchange: Exchange = MessageExchange(transport, folder.split_file)
    exchange = receiver_for(state.plan.settings).wrap_exchange(exchange, transport)
    folder.repair_metrics(state.checkpoint)
    try:
        if not (is_over(state) and state.plan.settings.federation):  # planning has just waited
            transport.await_clients(state.plan, resuming=bool(state.round))
        if state.plan.limits and not state.round:
            state = _reserved(folder, state, transport)
        catches_up = is_concluded(state) and bool(state.plan.settings.federation)
        while not is_over(state):
            folder.commit(state := run_round(state, exchange))
            folder.append_metrics(state.checkpoint)
            if on_commit:
                on_commit(state.checkpoint.record)
        if catches_up or not is_concluded(state):
            _replace_last_round(folder, state := _concluded(folder, state, exchange))
        reported = folder.reported_state(state)
        exchange(finishing_request(reported, warnings_about(reported, folder.read_metrics())))
        write_results(folder, state)
    except DivergedError as error:
        transport.cancel(state.plan)  # it cannot go on, so the rest of its budget is free again
        raise RunError(_go_back(folder, state, error)) from error
    finally:
        shutil.rmtree(folder.exchange, ignore_errors=True)


def _reserved(folder: RunFolder, state: State, transport: Transport) -> State:
    """Reserve the run's cost on every site with a limit, or on none, before any spends on it."""
    was_reserved = state.checkpoint.reserved
    folder.commit(state := state.with_checkpoint(reserved=True))
    try:
        transport.reserve(state.plan)
    except InputError:
        if not was_reserved:  # or a site may have trained already
            transport.cancel(state.plan)
            folder.commit(state.with_checkpoint(reserved=False))
        raise
    return state


def _concluded(folder: RunFolder, state: State, exchange: Exchange) -> State:
    """With a final evaluation of the reported models, or with the scores that it lacked."""
    before = folder.reported_state(state)
    after = (evaluate_absent_clients if is_concluded(state) else evaluate_as_final)(
        before, exchange
    )
    if reports_its_last_round(state):
        # Ending at a round that was evaluated already gives what a run of that length would.
        counted = state.checkpoint.evaluations and not is_concluded(state)
        return (
            after.with_record(bytes_down=state.checkpoint.record["bytes_down"])
            if counted
            else after
        )
    earlier = state.checkpoint.result.bytes_down if state.checkpoint.result else 0
    sent = after.checkpoint.record["bytes_down"] - before.checkpoint.record["bytes_down"]
    scored = after.checkpoint.model_dump(include={"round", "evaluations", "totals"})
    return state.with_checkpoint(result=Result(**scored, bytes_down=earlier + sent))


def _replace_last_round(folder: RunFolder, state: State) -> None:
    folder.commit(state)
    folder.repair_metrics(state.checkpoint)


def _go_back(folder: RunFolder, state: State, error: DivergedError) -> str:
    """Leave the folder at its last good round, and say what can be done from there."""
    lines, checkpoint = [str(error)], state.checkpoint
    for client, why in checkpoint.record.get("out_of_line", {}).items():
        lines.append(f"In round {state.round}, {client} was counted although {why}.")
    if error.weights_of == state.round and (good := checkpoint.retained.get(LAST_GOOD)):
        state = folder.read_state(good.round)
        _replace_last_round(folder, state := without_last_good(state))
    lines.append("Start again in another `out`, with a lower `lr` or without the cause.")
    if state.round:
        lines.append(f"Round {state.round} is the last good one, and the run is kept there.")
    if ending := state.plan.ending_at(state.round):
        out = shlex.quote(str(folder.path))
        lines[-1] += f" To end it there, add: --rounds {ending.settings.rounds} --out {out}"
    return "\n".join(lines)
