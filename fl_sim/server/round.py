"""One round of training, as plain functions from the server's state to its next state.

They deal only in tensors and their roles, and so are the same for every method.
"""

import time
from collections.abc import Sequence
from dataclasses import replace

from fl_sim.protocol.messages import ClientResult
from fl_sim.protocol.plan import SERVER
from fl_sim.server.aggregation import aggregate
from fl_sim.server.client_sampler import participants
from fl_sim.server.receivers import receiver_for
from fl_sim.server.requests import TIMED_OUT, Exchange, Request, Responses
from fl_sim.server.screening import Screening
from fl_sim.server.state import State
from fl_sim.server.stopping import is_over, require_quorum, with_retained_rounds, without_last_good
from fl_sim.server.summary_metrics import client_scores, mean_of_defined, summary_metrics
from fl_sim.server.totals import add_sums, validation_score
from fl_sim.tasks.registry import task_for


def run_round(state: State, exchange: Exchange) -> State:
    """Train, aggregate and, if it is due, evaluate. The caller commits the state returned."""
    started = time.monotonic()
    after = after_training(state, exchange(training_request(state)))
    if state.plan.evaluates(after.round):
        request = replace(evaluation_request(after), next_request=_next_training(state, after))
        after = after_evaluation(after, exchange(request))
    after = with_retained_rounds(state, after)
    return after.with_record(seconds=round(time.monotonic() - started, 4))


def training_request(state: State) -> Request:
    """Ask the parties that the next round samples to train."""
    plan = state.plan
    server_round = state.round + 1
    phase, _ = plan.phase_at(server_round)
    work = participants(plan, server_round).work
    workloads = {name: plan.training_images(name) for name in work}
    server_splits = ("train",) if phase.on_server else ()
    request = Request("train", state, plan.round_info(server_round), workloads, server_splits)
    return replace(request, work={name: share for name, share in work.items() if share < 1})


def _next_training(committed: State, state: State) -> Request | None:
    """Return the next round's request, if it is safe to send along with this round's evaluation."""
    plan = state.plan
    phase, _ = plan.phase_at(state.round)
    next_phase, _ = plan.phase_at(state.round + 1)
    if plan.chooses_round or is_over(state):  # there may be no next round
        return None
    if next_phase is not phase or phase.on_server:  # it needs other tensors
        return None
    if plan.settings.epsilon:  # after a crash, the weights may differ, and it would be paid twice
        return None
    # Until this round is committed, a restart goes back to the last one, which clients must keep.
    retained = state.checkpoint.retained | {"committed": committed.retain()}
    return training_request(state.with_checkpoint(retained=retained))


def after_training(state: State, responses: Responses) -> State:
    """Screen the uploads, aggregate those that count, and advance to the next round."""
    plan = state.plan
    server_round = state.round + 1
    phase, _ = plan.phase_at(server_round)
    receiver = receiver_for(plan.settings)
    screening = Screening() if phase.on_server else receiver.screen(state, responses)
    responses = replace(responses, results=responses.results | screening.refused)
    if responses.results:  # a client sampler may leave a round empty
        require_quorum(plan, server_round, responses.results, trained=True)

    results = responses.succeeded()
    weights = {name: plan.weight(name) for name in results if name != SERVER}
    if phase.on_server:
        shared = {**state.shared, **responses.upload(SERVER)}
        trained = replace(state, shared=shared, aggregator_states={})
        loss = results[SERVER].loss
    else:
        trained = aggregate(state, *receiver.decode(state, weights, responses.upload))
        loss = _mean_loss(results, weights)

    versions = state.checkpoint.versions
    if plan.job.stores_state(phase.trains):
        versions = versions | dict.fromkeys(weights, server_round)
    peak_memory = max((result.peak_memory for result in results.values()), default=0)
    after = next_round(trained).with_checkpoint(
        versions=versions,
        peak_memory=max(peak_memory, state.checkpoint.peak_memory),
        usual_update=screening.usual_update,
    )
    after = after.with_record(trained=list(weights), train_loss=loss, bytes_up=screening.bytes_up)
    after = _record_dropouts(_record_responses(after, responses))
    after = after.with_record(bytes_down_training=after.checkpoint.record["bytes_down"])
    after = _record_logged(after, "train", [result.logged for result in results.values()])
    if screening.outliers:
        after = after.with_record(out_of_line=screening.outliers)
    return after


def next_round(state: State) -> State:
    """Return the state of the next round, before anything has happened in it."""
    server_round = state.round + 1
    phase, _ = state.plan.phase_at(server_round)
    record = {
        "round": server_round,
        "phase": phase.name,
        "seconds": 0.0,
        "trained": [],
        "train_loss": None,
        "bytes_up": 0,
        "bytes_down": 0,
        "left_out": {},
    }
    return state.with_checkpoint(
        round=server_round,
        record=record,
        earlier_records=tuple(state.checkpoint.last_records()),
        evaluations={},
        totals={},
        final=False,
        result=None,
    )


def evaluation_request(state: State) -> Request:
    """Ask the clients to evaluate this round's model, and the server too if it has images."""
    # A site that has just cost this round a timeout is not waited for a second time.
    left_out = state.checkpoint.record["left_out"]
    clients = [name for name in state.plan.split_sizes if left_out.get(name) != TIMED_OUT]
    return replace(_evaluation_of(state, clients), server_splits=_server_splits(state))


def after_evaluation(state: State, responses: Responses) -> State:
    """Record the round's scores, by client and summed over the clients."""
    totals, responses = add_sums(state.plan, {}, responses)
    require_quorum(state.plan, state.round, responses.results, trained=False)
    final = state.plan.round_info(state.round).final
    state = state.with_checkpoint(evaluations={}, totals=totals, final=final)
    return _record_evaluations(state, responses)


def evaluate_as_final(state: State, exchange: Exchange) -> State:
    """Evaluate a committed round as the run's last."""
    responses = exchange(evaluation_request(state))
    return without_last_good(after_evaluation(state, responses))


def evaluate_absent_clients(state: State, exchange: Exchange) -> State:
    """Give a finished run's last weights to the clients that have no score for them."""
    absent = [name for name in state.plan.split_sizes if name not in state.checkpoint.evaluations]
    responses = exchange(_evaluation_of(state, absent))
    totals, responses = add_sums(state.plan, state.checkpoint.totals, responses)
    # Without the other clients' totals, which release 0.1.0 did not keep, these would mislead.
    if state.checkpoint.totals:
        state = state.with_checkpoint(totals=totals)
    return _record_evaluations(state, responses)


def finishing_request(state: State, warnings: Sequence[str]) -> Request:
    """Tell the clients which version of their state is final, so that they drop the others."""
    everyone = dict.fromkeys(state.plan.split_sizes, 1)
    shortened = tuple(text[:4000] for text in warnings[:100])
    round_info = state.plan.round_info(state.round)
    return Request("finish", state, round_info, everyone, warnings=shortened)


def _evaluation_of(state: State, clients: list[str]) -> Request:
    sizes = state.plan.split_sizes
    workloads = {name: sizes[name].n_test + sizes[name].n_val for name in clients}
    return Request("evaluate", state, state.plan.round_info(state.round), workloads)


def _server_splits(state: State) -> tuple[str, ...]:
    """List the splits of its own images that the server evaluates in this round."""
    plan = state.plan
    phase, _ = plan.phase_at(state.round)
    splits = []
    if phase.on_server and plan.server.n_val:
        splits.append("val")
    # The target domain is seen once, at the end, and only by a model that needs no client.
    is_final = plan.round_info(state.round).final
    if is_final and plan.server.n_test and not plan.has_personal_models:
        splits.append("test")
    return tuple(splits)


def _record_evaluations(state: State, responses: Responses) -> State:
    """Add the clients' evaluations to the checkpoint, and their summary to the round's record."""
    known = dict(state.checkpoint.evaluations)
    for name, result in responses.succeeded().items():
        if result.evaluation:
            known[name] = result.evaluation
    parties = (*state.plan.split_sizes, SERVER)
    evaluations = {name: known[name] for name in parties if name in known}
    state = _record_responses(state.with_checkpoint(evaluations=evaluations), responses)

    task = task_for(state.plan.settings)
    scores = summary_metrics(task.headline, evaluations)
    scores[task.headline.by_client_key] = client_scores(task.headline, evaluations)
    if task.selection_metric(state.plan.settings) is not task.headline:
        scores["val_score"] = validation_score(state)
    logged = [evaluation.logged for name, evaluation in evaluations.items() if name != SERVER]
    return _record_logged(state.with_record(**scores), "eval", logged)


def _record_dropouts(state: State) -> State:
    """Record the clients that a sampler made drop out, and the models that they would have got."""
    dropped = participants(state.plan, state.round).dropped
    if not dropped:
        return state
    wasted = sum(state.plan.download_bytes(state.round, name) for name in dropped)
    bytes_down = state.checkpoint.record["bytes_down"] + wasted
    return state.with_record(dropped_out=dropped, bytes_down=bytes_down)


def _record_logged(state: State, step: str, by_client: list[dict[str, float]]) -> State:
    """Record the mean of each value that the method has logged, over the clients that have it."""
    names = sorted({name for values in by_client for name in values})
    means = {
        f"{step}/{name}": mean_of_defined(values.get(name) for values in by_client)
        for name in names
    }
    if not means:
        return state
    return state.with_record(logged=state.checkpoint.record.get("logged", {}) | means)


def _record_responses(state: State, responses: Responses) -> State:
    """Add the traffic and the failed clients to the round's record."""
    record = state.checkpoint.record
    left_out = responses.failures() | record["left_out"]
    state = state.with_record(
        bytes_down=record["bytes_down"] + responses.bytes_down,
        left_out=dict(sorted(left_out.items())),
    )
    if state.plan.settings.scope == "pooled":  # it stands for one party, which sends nothing
        state = state.with_record(bytes_up=0, bytes_down=0)
    if not all(result.repeatable for result in responses.results.values()):
        state = state.with_record(repeatable=False)
    return state


def _mean_loss(results: dict[str, ClientResult], weights: dict[str, int]) -> float | None:
    """Average the clients' losses. A method with a loop of its own may have recorded none."""
    losses = {name: result.loss for name, result in results.items() if result.loss is not None}
    if not losses:
        return None
    total = sum(loss * weights[name] for name, loss in losses.items())
    return total / sum(weights[name] for name in losses)
