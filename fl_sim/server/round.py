"""A round, as plain functions from one state to the next. They know tensors, and no method."""

import time
from collections.abc import Sequence
from dataclasses import replace

from fl_sim.protocol.messages import ClientResult
from fl_sim.protocol.plan import SERVER
from fl_sim.server.aggregation import combine
from fl_sim.server.receivers import receiver_for
from fl_sim.server.requests import SILENT, Exchange, Request, Responses
from fl_sim.server.screening import Screening
from fl_sim.server.state import State
from fl_sim.server.stopping import is_over, proven, require_quorum, with_retained_rounds
from fl_sim.server.summary_metrics import client_scores, summary_metrics
from fl_sim.server.totals import add_sums, validation_score
from fl_sim.tasks.registry import task_for


def run_round(state: State, exchange: Exchange) -> State:
    started = time.monotonic()
    after = after_training(state, exchange(training_request(state)))
    if state.plan.evaluates(after.round):
        request = replace(evaluation_request(after), then=_next_training(state, after))
        after = after_evaluation(after, exchange(request))
    return with_retained_rounds(state, after).recording(
        seconds=round(time.monotonic() - started, 4)
    )


def training_request(state: State) -> Request:
    plan, number = state.plan, state.round + 1
    costs = {name: plan.training_images(name) for name in plan.sample(number)}
    own_splits = ("train",) if plan.phase_at(number)[0].on_server else ()
    return Request("train", state, plan.round_info(number), costs, own_splits)


def _next_training(committed: State, state: State) -> Request | None:
    """Unless the scores decide whether there is one, or it is of other tensors."""
    plan = state.plan
    phase, following = (plan.phase_at(state.round + ahead)[0] for ahead in (0, 1))
    if plan.chooses_round or is_over(state) or phase is not following or phase.on_server:
        return None
    if plan.settings.epsilon:  # after a crash, the weights may differ, and it would be paid twice
        return None
    # Until this round is committed, a restart goes back to the last one.
    return training_request(
        state.noting(retained=state.checkpoint.retained | {"committed": committed.retain()})
    )


def after_training(state: State, responses: Responses) -> State:
    plan, number = state.plan, state.round + 1
    phase = plan.phase_at(number)[0]
    receiver = receiver_for(plan.settings)
    screening = Screening() if phase.on_server else receiver.screen(state, responses)
    responses = replace(responses, reports=responses.reports | screening.refused)
    require_quorum(plan, number, responses.reports, trained=True)

    reports = responses.succeeded()
    weights = {name: plan.weight(name) for name in reports if name != SERVER}
    if phase.on_server:
        trained = replace(
            state, shared={**state.shared, **responses.upload(SERVER)}, aggregator_states={}
        )
        loss = reports[SERVER].loss
    else:
        trained = combine(state, *receiver.decode(state, weights, responses.upload))
        loss = _mean_loss(reports, weights)

    before, stores = state.checkpoint, plan.job.stores_state(phase.trains)
    after = next_round(trained).noting(
        versions=before.versions | dict.fromkeys(weights if stores else (), number),
        peak_memory=max(before.peak_memory, *(one.peak_memory for one in reports.values())),
        usual_update=screening.usual_update,
    )
    after = after.recording(trained=list(weights), train_loss=loss, bytes_up=screening.bytes_up)
    after = _with_answers(after, responses)
    return after.recording(out_of_line=screening.suspects) if screening.suspects else after


def next_round(state: State) -> State:
    """The next round, before anything has happened in it."""
    number = state.round + 1
    record = {
        "round": number,
        "phase": state.plan.phase_at(number)[0].name,
        "seconds": 0.0,
        "trained": [],
        "train_loss": None,
        "bytes_up": 0,
        "bytes_down": 0,
        "left_out": {},
    }
    earlier = tuple(state.checkpoint.last_records())
    return state.noting(
        round=number,
        record=record,
        earlier_records=earlier,
        evaluations={},
        totals={},
        final=False,
        result=None,
    )


def evaluation_request(state: State) -> Request:
    # A site that has just cost this round a timeout is not waited for a second time.
    left_out = state.checkpoint.record["left_out"]
    clients = [name for name in state.plan.split_sizes if left_out.get(name) != SILENT]
    return replace(_evaluation_of(state, clients), own_splits=_own_splits(state))


def after_evaluation(state: State, responses: Responses) -> State:
    totals, responses = add_sums(state.plan, {}, responses)
    require_quorum(state.plan, state.round, responses.reports, trained=False)
    state = state.noting(
        evaluations={}, totals=totals, final=state.plan.round_info(state.round).final
    )
    return _with_evaluations(state, responses)


def end_here(state: State, exchange: Exchange) -> State:
    """Evaluate a committed round as the run's last."""
    return proven(after_evaluation(state, exchange(evaluation_request(state))))


def catch_up(state: State, exchange: Exchange) -> State:
    """Give a finished run's last weights to the clients that have no score for them."""
    absent = [name for name in state.plan.split_sizes if name not in state.checkpoint.evaluations]
    responses = exchange(_evaluation_of(state, absent))
    totals, responses = add_sums(state.plan, state.checkpoint.totals, responses)
    # Release 0.1.0 kept no totals, and the latecomers' alone would mislead.
    return _with_evaluations(state.noting(totals=state.checkpoint.totals and totals), responses)


def finishing_request(state: State, warnings: Sequence[str]) -> Request:
    """Tell the clients which version is final, so that they drop the others."""
    everyone = dict.fromkeys(state.plan.split_sizes, 1)
    shortened = tuple(text[:4000] for text in warnings[:100])
    return Request(
        "finish", state, state.plan.round_info(state.round), everyone, warnings=shortened
    )


def _evaluation_of(state: State, clients: list[str]) -> Request:
    held = state.plan.split_sizes
    costs = {name: held[name].n_test + held[name].n_val for name in clients}
    return Request("evaluate", state, state.plan.round_info(state.round), costs)


def _own_splits(state: State) -> tuple[str, ...]:
    """The target is seen once, at the end, and only by a model that needs no client."""
    plan = state.plan
    validates = plan.phase_at(state.round)[0].on_server and plan.server.n_val
    tests = (
        plan.round_info(state.round).final and plan.server.n_test and not plan.has_personal_models
    )
    return ("val",) * bool(validates) + ("test",) * bool(tests)


def _with_evaluations(state: State, responses: Responses) -> State:
    scored = {name: one.evaluation for name, one in responses.succeeded().items() if one.evaluation}
    merged = state.checkpoint.evaluations | scored
    evaluations = {
        name: merged[name] for name in (*state.plan.split_sizes, SERVER) if name in merged
    }
    task = task_for(state.plan.settings)
    state = _with_answers(state.noting(evaluations=evaluations), responses)
    by_client = {task.headline.by_client_key: client_scores(task.headline, evaluations)}
    state = state.recording(**summary_metrics(task.headline, evaluations), **by_client)
    if task.selection_metric(state.plan.settings) is task.headline:
        return state
    return state.recording(val_score=validation_score(state))


def _with_answers(state: State, responses: Responses) -> State:
    record = state.checkpoint.record
    state = state.recording(
        bytes_down=record["bytes_down"] + responses.bytes_down,
        left_out=dict(sorted((responses.failures() | record["left_out"]).items())),
    )
    if state.plan.settings.scope == "pooled":  # it stands for one party, which sends nothing
        state = state.recording(bytes_up=0, bytes_down=0)
    repeatable = all(report.repeatable for report in responses.reports.values())
    return state if repeatable else state.recording(repeatable=False)


def _mean_loss(reports: dict[str, ClientResult], weights: dict[str, int]) -> float | None:
    """A method with a loop of its own may record none."""
    known = [(one.loss, weights[name]) for name, one in reports.items() if one.loss is not None]
    return sum(loss * n for loss, n in known) / sum(n for _, n in known) if known else None
