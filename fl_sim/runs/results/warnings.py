"""The warnings that are shown with a run's result."""

from typing import Any

from fl_sim.protocol.plan import SERVER
from fl_sim.server.client_sampler import client_samplers
from fl_sim.server.state import State
from fl_sim.server.summary_metrics import mean_of_defined
from fl_sim.server.totals import summed, summed_state
from fl_sim.tasks.registry import task_for
from fl_sim.utils.errors import listing, plural

Records = list[dict[str, Any]]

_DIVERGED_LOSS = 3  # times that of the first round, and that of guessing
_HUGE_TEST_LOSS = 10  # times that of guessing
_MAX_CLIENTS_LISTED = 8


def warnings_about(state: State, records: Records) -> list[str]:
    """List the warnings about a result, given the reported round's state and metrics.jsonl."""
    return [
        *state.plan.warnings,
        *_nobody_trained(state, records),
        *_unscored_clients(state),
        *_events_by_client(records, "left_out", "was left out of"),
        *_events_by_client(records, "out_of_line", "was counted, but is suspect, in"),
        *_rising_loss(state, records),
        *_huge_test_loss(state),
        *_method_warnings(state),
        *task_warnings(state),
        *_training_did_not_help(state, records),
    ]


def _nobody_trained(state: State, records: Records) -> list[str]:
    if client_samplers.is_built_in(state.plan.settings) or not records:
        return []
    if any(record["trained"] for record in records if record["phase"] == records[-1]["phase"]):
        return []
    return ["no client trained: in every round, the client sampler chose none or all dropped out."]


def _unscored_clients(state: State) -> list[str]:
    split_sizes, evaluations = state.plan.split_sizes, state.checkpoint.evaluations
    tested = [name for name, sizes in split_sizes.items() if sizes.n_test]
    too_noisy = {
        name for name in state.plan.limits if name in evaluations and not evaluations[name].test
    }
    unscored = [name for name in tested if name not in evaluations or name in too_noisy]
    if not unscored:
        return []
    return [
        f"the means are over {len(tested) - len(unscored)} of {len(split_sizes)} clients: the last "
        f"round has no score for {listing(unscored)}."
    ]


def _events_by_client(records: Records, key: str, verb: str) -> list[str]:
    """List the rounds in which each client appears under `key`, with the first round's reason."""
    events: dict[str, dict[int, str]] = {}
    for record in records:
        for client, reason in record.get(key, {}).items():
            events.setdefault(client, {})[record["round"]] = reason
    lines = [
        f"{client} {verb} {plural('round', len(rounds))} {listing(map(str, rounds))}: "
        f"{rounds[min(rounds)].rstrip('.')}."
        for client, rounds in sorted(events.items())
    ]
    if len(lines) <= _MAX_CLIENTS_LISTED:
        return lines
    rest = f"so were {len(lines) - _MAX_CLIENTS_LISTED} more clients: see `{key}` in metrics.jsonl."
    return [*lines[:_MAX_CLIENTS_LISTED], rest]


def _guessing_loss(state: State) -> float | None:
    return task_for(state.plan.settings).chance_loss(len(state.plan.job.classes))


def _rising_loss(state: State, records: Records) -> list[str]:
    losses = [
        record["train_loss"]
        for record in records[: state.round or None]
        if record["train_loss"] is not None
    ]
    guessing = _guessing_loss(state)
    if not losses or losses[-1] <= _DIVERGED_LOSS * max(losses[0], guessing or 0):
        return []
    return [
        f"the training loss rose from {losses[0]:.3g} to {losses[-1]:.3g}, so the run has "
        "diverged. A lower `lr` may help."
    ]


def _huge_test_loss(state: State) -> list[str]:
    """Catch what the training loss misses: divergence in round 1, or in the server's last step."""
    evaluations = state.checkpoint.evaluations.values()
    loss = mean_of_defined(one.test.get("loss") for one in evaluations if one.test)
    guessing = _guessing_loss(state)
    if loss is None or guessing is None or loss <= _HUGE_TEST_LOSS * guessing:
        return []
    return [
        f"the mean test loss is {loss:.3g}, where guessing gives {guessing:.3g}, so the model has "
        "diverged or is grossly overconfident."
    ]


def _method_warnings(state: State) -> list[str]:
    clients: dict[str, list[str]] = {}
    for name, evaluation in state.checkpoint.evaluations.items():
        if evaluation.warning:
            clients.setdefault(evaluation.warning, []).append(name)
    total = len(state.plan.split_sizes)
    return [
        f"on {len(names)} of {total} clients ({listing(names)}), {text}"
        for text, names in clients.items()
    ]


def task_warnings(state: State) -> list[str]:
    """Warn of useless predictions on the clients' test images, made without any threshold."""
    plan, overall = state.plan, summed(state, "test")
    if overall is None:
        return []
    clients = {
        name: summed_state(plan, evaluation.sums["test"], whole=False)
        for name, evaluation in state.checkpoint.evaluations.items()
        if name != SERVER and evaluation.sums.get("test")
    }
    return overall.task.result_warnings(overall, clients, plan)


def _training_did_not_help(state: State, records: Records) -> list[str]:
    """Warn if the reported round solved for the head, although the run went on to train."""
    reported_phase = state.plan.phases[-1]
    if not (reported_phase.solves and records and records[-1]["phase"] != reported_phase.name):
        return []
    return [
        "no trained round beat the closed-form head on validation images, so that is the result."
    ]
