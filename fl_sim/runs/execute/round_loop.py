"""The loop that runs and commits rounds. Flower's own starts at round 1 and saves nothing."""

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
    on_sites = bool(state.plan.settings.federation)
    try:
        if not (on_sites and is_over(state)):  # in that case, planning has just waited for them
            transport.await_clients(state.plan, resuming=bool(state.round))
        if state.plan.limits and not state.round:
            state = _reserve_budget(folder, state, transport)
        sites_may_have_missed_end = on_sites and is_concluded(state)
        while not is_over(state):
            state = run_round(state, exchange)
            folder.commit(state)
            folder.append_metrics(state.checkpoint)
            if on_commit:
                on_commit(state.checkpoint.record)
        if sites_may_have_missed_end or not is_concluded(state):
            state = _evaluate_reported_models(folder, state, exchange)
            _replace_last_round(folder, state)
        reported = folder.reported_state(state)
        exchange(finishing_request(reported, warnings_about(reported, folder.read_metrics())))
        write_results(folder, state)
    except DivergedError as error:
        transport.cancel(state.plan)  # the run cannot continue, so the rest of its budget is freed
        last_good = _roll_back(folder, state, error)
        raise RunError(_divergence_message(folder, error, state, last_good)) from error
    finally:
        shutil.rmtree(folder.exchange, ignore_errors=True)


def _reserve_budget(folder: RunFolder, state: State, transport: Transport) -> State:
    """Reserve the run's cost on every site with a limit, or on none, before any spends on it."""
    was_reserved = state.checkpoint.reserved
    state = state.with_checkpoint(reserved=True)
    folder.commit(state)
    try:
        transport.reserve(state.plan)
    except InputError:
        if not was_reserved:  # otherwise a site may have trained already
            transport.cancel(state.plan)
            folder.commit(state.with_checkpoint(reserved=False))
        raise
    return state


def _evaluate_reported_models(folder: RunFolder, state: State, exchange: Exchange) -> State:
    """Give the reported models their final evaluation, or collect the scores that it lacked."""
    was_concluded = is_concluded(state)
    before = folder.reported_state(state)
    after = (
        evaluate_absent_clients(before, exchange)
        if was_concluded
        else evaluate_as_final(before, exchange)
    )
    if state.reports_its_last_round:
        if state.checkpoint.evaluations and not was_concluded:
            # The round was evaluated already. Count that once, as a run of this length would.
            return after.with_record(bytes_down=state.checkpoint.record["bytes_down"])
        return after
    sent_earlier = state.checkpoint.result.bytes_down if state.checkpoint.result else 0
    sent = after.checkpoint.record["bytes_down"] - before.checkpoint.record["bytes_down"]
    scores = after.checkpoint.model_dump(include={"round", "evaluations", "totals"})
    return state.with_checkpoint(result=Result(**scores, bytes_down=sent_earlier + sent))


def _replace_last_round(folder: RunFolder, state: State) -> None:
    folder.commit(state)
    folder.repair_metrics(state.checkpoint)


def _roll_back(folder: RunFolder, state: State, error: DivergedError) -> State:
    """Leave the folder at its last good round, and return that round's state."""
    last_good = state.checkpoint.retained.get(LAST_GOOD)
    if error.weights_of != state.round or not last_good:
        return state
    state = without_last_good(folder.read_state(last_good.round))
    _replace_last_round(folder, state)
    return state


def _divergence_message(
    folder: RunFolder, error: DivergedError, last: State, last_good: State
) -> str:
    """Say why the run diverged, and what can be done from its last good round."""
    lines = [str(error)]
    for client, reason in last.checkpoint.record.get("out_of_line", {}).items():
        lines.append(f"In round {last.round}, {client} was counted although {reason}.")
    lines.append("Start again in another `out`, with a lower `lr` or without the cause.")
    if last_good.round:
        lines.append(f"Round {last_good.round} is the last good one, and the run is kept there.")
    shorter_plan = last_good.plan.ending_at(last_good.round)
    if shorter_plan:
        out = shlex.quote(str(folder.path))
        lines[-1] += f" To end it there, add: --rounds {shorter_plan.settings.rounds} --out {out}"
    return "\n".join(lines)
