"""The warnings that go out with a result."""

from typing import Any

from fl_sim.protocol.plan import SERVER
from fl_sim.server.state import State
from fl_sim.server.summary_metrics import mean_of_defined
from fl_sim.server.totals import summed, summed_state
from fl_sim.tasks.registry import task_for
from fl_sim.utils.errors import listing, plural

Records = list[dict[str, Any]]

_DIVERGED_LOSS = 3  # times that of the first round, and that of guessing
_HUGE_TEST_LOSS = 10  # times that of guessing


def warnings_about(state: State, records: Records) -> list[str]:
    checks = (
        _survivors,
        _left_out,
        _out_of_line,
        _rising_loss,
        _huge_test_loss,
        _of_the_method,
        _of_the_task,
        _untrained,
    )
    return [*state.plan.warnings, *(text for check in checks for text in check(state, records))]


def _survivors(state: State, records: Records) -> list[str]:
    held, scored = state.plan.split_sizes, state.checkpoint.evaluations
    tested = [name for name in held if held[name].n_test]
    drowned = {name for name in state.plan.limits if name in scored and not scored[name].test}
    if not (lost := [name for name in tested if name not in scored or name in drowned]):
        return []
    return [
        f"the means are over {len(tested) - len(lost)} of {len(held)} clients: the last round has "
        f"no score for {listing(lost)}."
    ]


def _left_out(state: State, records: Records) -> list[str]:
    return _by_client(records, "left_out", "was left out of")


def _out_of_line(state: State, records: Records) -> list[str]:
    return _by_client(records, "out_of_line", "was counted, but is suspect, in")


def _by_client(records: Records, key: str, verb: str, most: int = 8) -> list[str]:
    events: dict[str, dict[int, str]] = {}
    for record in records:
        for client, why in record.get(key, {}).items():
            events.setdefault(client, {})[record["round"]] = why
    lines = [
        f"{client} {verb} {plural('round', len(rounds))} {listing(map(str, rounds))}: "
        f"{rounds[min(rounds)].rstrip('.')}."
        for client, rounds in sorted(events.items())
    ]
    rest = [f"so were {len(lines) - most} more clients: see `{key}` in metrics.jsonl."]
    return lines[:most] + (rest if len(lines) > most else [])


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


def _huge_test_loss(state: State, records: Records) -> list[str]:
    """The training loss misses a divergence in the first round, or in the server's last step."""
    tests = [one.test for one in state.checkpoint.evaluations.values() if one.test]
    loss, guessing = (
        mean_of_defined(one.get("loss") for one in tests),
        _guessing_loss(state),
    )
    if loss is None or guessing is None or loss <= _HUGE_TEST_LOSS * guessing:
        return []
    return [
        f"the mean test loss is {loss:.3g}, where guessing gives {guessing:.3g}, so the model has "
        "diverged or is grossly overconfident."
    ]


def _of_the_method(state: State, records: Records) -> list[str]:
    clients: dict[str, list[str]] = {}
    for name, evaluation in state.checkpoint.evaluations.items():
        if evaluation.warning:
            clients.setdefault(evaluation.warning, []).append(name)
    total = len(state.plan.split_sizes)
    return [
        f"on {len(names)} of {total} clients ({listing(names)}), {text}"
        for text, names in clients.items()
    ]


def _of_the_task(state: State, records: Records) -> list[str]:
    plan, overall = state.plan, summed(state, "test")
    if overall is None:
        return []
    clients = {
        name: summed_state(plan, evaluation.sums["test"], whole=False)
        for name, evaluation in state.checkpoint.evaluations.items()
        if name != SERVER and evaluation.sums.get("test")
    }
    return overall.task.result_warnings(overall, clients, plan)


def _untrained(state: State, records: Records) -> list[str]:
    """`state` is the reported round's."""
    if not (
        state.plan.phases[-1].solves
        and records
        and records[-1]["phase"] != state.plan.phases[-1].name
    ):
        return []
    return [
        "no trained round beat the closed-form head on validation images, so that is the result."
    ]
