"""The warnings that go out with a result."""

import math
from typing import Any

from fl_sim.basics.errors import listing
from fl_sim.server.state import State

Records = list[dict[str, Any]]

_DIVERGED_LOSS = 3  # times that of the first round, and that of guessing


def warnings_about(state: State, records: Records) -> list[str]:
    checks = (_survivors, _left_out, _out_of_line, _rising_loss, _of_the_method)
    return [*state.plan.warnings, *(text for check in checks for text in check(state, records))]


def _survivors(state: State, records: Records) -> list[str]:
    held, scored = state.plan.holdings, state.checkpoint.evaluations
    tested = [name for name in held if held[name].n_test]
    if not (lost := [name for name in tested if name not in scored]):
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
        f"{client} {verb} round{'s' * (len(rounds) > 1)} {listing(map(str, rounds))}: "
        f"{rounds[min(rounds)].rstrip('.')}."
        for client, rounds in sorted(events.items())
    ]
    rest = [f"so were {len(lines) - most} more clients: see `{key}` in metrics.jsonl."]
    return lines[:most] + (rest if len(lines) > most else [])


def _rising_loss(state: State, records: Records) -> list[str]:
    losses = [
        record["train_loss"]
        for record in records[: state.round or None]
        if record["train_loss"] is not None
    ]
    guessing = math.log(len(state.plan.job.classes))
    if not losses or losses[-1] <= _DIVERGED_LOSS * max(losses[0], guessing):
        return []
    return [
        f"the training loss rose from {losses[0]:.3g} to {losses[-1]:.3g}, so the run has "
        "diverged. A lower `lr` may help."
    ]


def _of_the_method(state: State, records: Records) -> list[str]:
    clients: dict[str, list[str]] = {}
    for name, evaluation in state.checkpoint.evaluations.items():
        if evaluation.warning:
            clients.setdefault(evaluation.warning, []).append(name)
    total = len(state.plan.holdings)
    return [
        f"on {len(names)} of {total} clients ({listing(names)}), {text}"
        for text, names in clients.items()
    ]
