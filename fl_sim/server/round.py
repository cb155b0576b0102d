"""A round, as plain functions from one state to the next. They know tensors, and no method."""

import time
from collections.abc import Sequence
from dataclasses import replace

from fl_sim.protocol.messages import Report
from fl_sim.protocol.plan import SERVER
from fl_sim.server.aggregation import combine
from fl_sim.server.calls import SILENT, Answers, Call, Exchange
from fl_sim.server.screening import Screening, screen
from fl_sim.server.state import State
from fl_sim.server.stopping import is_over, proven, require_quorum, with_pins
from fl_sim.server.summary_metrics import headline_scores
from fl_sim.server.totals import add_sums, validation_score


def play(state: State, exchange: Exchange) -> State:
    started = time.monotonic()
    after = after_training(state, exchange(training_call(state)))
    if state.plan.evaluates(after.round):
        call = replace(evaluation_call(after), then=_next_training(state, after))
        after = after_evaluation(after, exchange(call))
    return with_pins(state, after).recording(seconds=round(time.monotonic() - started, 4))


def training_call(state: State) -> Call:
    plan, number = state.plan, state.round + 1
    costs = {name: plan.training_images(name) for name in plan.sample(number)}
    own_splits = ("train",) if plan.phase_at(number)[0].on_server else ()
    return Call("train", state, plan.turn(number), costs, own_splits)


def _next_training(committed: State, state: State) -> Call | None:
    """Unless the scores decide whether there is one, or it is of other tensors."""
    plan = state.plan
    phase, following = (plan.phase_at(state.round + ahead)[0] for ahead in (0, 1))
    if plan.chooses_round or is_over(state) or phase is not following or phase.on_server:
        return None
    if plan.settings.epsilon:  # after a crash, the weights may differ, and it would be paid twice
        return None
    # Until this round is committed, a restart goes back to the last one.
    return training_call(state.noting(pins=state.checkpoint.pins | {"committed": committed.pin()}))


def after_training(state: State, answers: Answers) -> State:
    plan, number = state.plan, state.round + 1
    phase = plan.phase_at(number)[0]
    screening = Screening() if phase.on_server else screen(state, answers)
    answers = replace(answers, reports=answers.reports | screening.refused)
    require_quorum(plan, number, answers.reports, trained=True)

    reports = answers.succeeded()
    weights = {name: plan.weight(name) for name in reports if name != SERVER}
    if phase.on_server:
        trained = replace(state, shared={**state.shared, **answers.upload(SERVER)}, rule_states={})
        loss = reports[SERVER].loss
    else:
        trained, loss = combine(state, list(reports), answers.upload), _mean_loss(reports, weights)

    before, stores = state.checkpoint, plan.job.stores_state(phase.solves)
    after = next_round(trained).noting(
        versions=before.versions | dict.fromkeys(weights if stores else (), number),
        peak_memory=max(before.peak_memory, *(one.peak_memory for one in reports.values())),
        usual_update=screening.usual_update,
    )
    after = after.recording(trained=list(weights), train_loss=loss, bytes_up=screening.bytes_up)
    after = _with_answers(after, answers)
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


def evaluation_call(state: State) -> Call:
    # A site that has just cost this round a timeout is not waited for a second time.
    left_out = state.checkpoint.record["left_out"]
    clients = [name for name in state.plan.holdings if left_out.get(name) != SILENT]
    return replace(_evaluation_of(state, clients), own_splits=_own_splits(state))


def after_evaluation(state: State, answers: Answers) -> State:
    totals, answers = add_sums(state.plan, {}, answers)
    require_quorum(state.plan, state.round, answers.reports, trained=False)
    state = state.noting(evaluations={}, totals=totals, final=state.plan.turn(state.round).final)
    return _with_evaluations(state, answers)


def end_here(state: State, exchange: Exchange) -> State:
    """Evaluate a committed round as the run's last."""
    return proven(after_evaluation(state, exchange(evaluation_call(state))))


def catch_up(state: State, exchange: Exchange) -> State:
    """Give a finished run's last weights to the clients that have no score for them."""
    absent = [name for name in state.plan.holdings if name not in state.checkpoint.evaluations]
    answers = exchange(_evaluation_of(state, absent))
    totals, answers = add_sums(state.plan, state.checkpoint.totals, answers)
    # Release 0.1.0 kept no totals, and the latecomers' alone would mislead.
    return _with_evaluations(state.noting(totals=state.checkpoint.totals and totals), answers)


def finishing_call(state: State, warnings: Sequence[str]) -> Call:
    """Tell the clients which version is final, so that they drop the others."""
    everyone = dict.fromkeys(state.plan.holdings, 1)
    shortened = tuple(text[:4000] for text in warnings[:100])
    return Call("finish", state, state.plan.turn(state.round), everyone, warnings=shortened)


def _evaluation_of(state: State, clients: list[str]) -> Call:
    held = state.plan.holdings
    costs = {name: held[name].n_test + held[name].n_val for name in clients}
    return Call("evaluate", state, state.plan.turn(state.round), costs)


def _own_splits(state: State) -> tuple[str, ...]:
    """The target is seen once, at the end, and only by a model that needs no client."""
    plan = state.plan
    validates = plan.phase_at(state.round)[0].on_server and plan.server.n_val
    tests = plan.turn(state.round).final and plan.server.n_test and not plan.has_personal_models
    return ("val",) * bool(validates) + ("test",) * bool(tests)


def _with_evaluations(state: State, answers: Answers) -> State:
    scored = {name: one.evaluation for name, one in answers.succeeded().items() if one.evaluation}
    merged = state.checkpoint.evaluations | scored
    evaluations = {name: merged[name] for name in (*state.plan.holdings, SERVER) if name in merged}
    accuracies = {
        name: one.test["accuracy"]
        for name, one in evaluations.items()
        if one.test and name != SERVER
    }
    state = _with_answers(state.noting(evaluations=evaluations), answers)
    state = state.recording(**headline_scores(evaluations), accuracies=accuracies)
    by_default = state.plan.settings.select_by == "accuracy"
    return state if by_default else state.recording(val_score=validation_score(state))


def _with_answers(state: State, answers: Answers) -> State:
    record = state.checkpoint.record
    state = state.recording(
        bytes_down=record["bytes_down"] + answers.bytes_down,
        left_out=dict(sorted((answers.failures() | record["left_out"]).items())),
    )
    if state.plan.settings.scope == "pooled":  # it stands for one party, which sends nothing
        state = state.recording(bytes_up=0, bytes_down=0)
    repeatable = all(report.repeatable for report in answers.reports.values())
    return state if repeatable else state.recording(repeatable=False)


def _mean_loss(reports: dict[str, Report], weights: dict[str, int]) -> float | None:
    """A method with a loop of its own may record none."""
    known = [(one.loss, weights[name]) for name, one in reports.items() if one.loss is not None]
    return sum(loss * n for loss, n in known) / sum(n for _, n in known) if known else None
