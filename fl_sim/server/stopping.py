"""When a run stops, and which earlier rounds it keeps in order to go back to them."""

import math
from collections.abc import Callable

from fl_sim.protocol.messages import ClientResult
from fl_sim.protocol.plan import SERVER, Plan
from fl_sim.server import early_stopping
from fl_sim.server.state import CHOSEN, RetainedRound, State
from fl_sim.utils.errors import RunError

LAST_GOOD = "last good"


class DivergedError(RunError):
    """Training diverged. It repeats to the bit, so the same command would diverge again."""

    def __init__(self, text: str, weights_of: int) -> None:
        super().__init__(text)
        self.weights_of = weights_of
        """The round whose weights the clients were given."""


def _rounds_are_done(state: State) -> bool:
    return state.round >= state.plan.rounds


def _last_good(before: State, after: State) -> RetainedRound | None:
    """Keep the previous round, which was trained from, until this round's weights are evaluated."""
    return None if after.checkpoint.evaluations else before.retain()


STOPPING_RULES: list[Callable[[State], bool]] = [
    _rounds_are_done,
    early_stopping.patience_is_exhausted,
]
RETENTION_RULES: dict[str, Callable[[State, State], RetainedRound | None]] = {
    LAST_GOOD: _last_good,
    CHOSEN: early_stopping.best_round,
}
"""Each rule takes the states before and after a round, and returns the round to keep, if any."""


def is_over(state: State) -> bool:
    return any(rule(state) for rule in STOPPING_RULES)


def is_concluded(state: State) -> bool:
    """Say whether the run is over, and its models have had their final evaluation."""
    if state.reports_its_last_round:
        return state.checkpoint.final
    return is_over(state) and state.checkpoint.result is not None


def without_last_good(state: State) -> State:
    """Drop the round to go back to, once this round's weights are known to work."""
    retained = dict(state.checkpoint.retained)
    retained.pop(LAST_GOOD, None)
    return state.with_checkpoint(retained=retained)


def with_retained_rounds(before: State, after: State) -> State:
    """Apply the retention rules to a round that has just ended."""
    retained = {name: rule(before, after) for name, rule in RETENTION_RULES.items()}
    return after.with_checkpoint(retained={name: kept for name, kept in retained.items() if kept})


def require_quorum(
    plan: Plan, server_round: int, results: dict[str, ClientResult], trained: bool
) -> None:
    """Raise unless the server's own step succeeded, and that of `quorum` of the clients."""
    weights_of = server_round - 1 if trained else server_round
    server = results.get(SERVER)
    if server and server.error:
        raise DivergedError(
            f"round {server_round} diverged on the server: {server.error}.", weights_of
        )
    asked = [result for name, result in results.items() if name != SERVER]
    if server and not asked:
        return
    failed = [result for result in asked if result.error]
    successes = len(asked) - len(failed)
    # Rounding first keeps 0.28 * 25, which is a little over 7, from needing 8 clients.
    needed = max(1, math.ceil(round(plan.settings.quorum * len(asked), 9)))
    if successes >= needed:
        return

    diverged = sum(result.diverged for result in failed)
    if diverged == len(asked) > 1:  # what they have in common is to blame, and none of them
        raise DivergedError(
            f"the run diverged in round {server_round}: the model's numbers are huge or not "
            "finite on every client.",
            weights_of,
        )
    verb = "trained" if trained else "were evaluated"
    lines = [
        f"in round {server_round}, {successes} of {len(asked)} clients {verb}, "
        f"below the quorum of {needed}:"
    ]
    lines += [f"  {result.client}: {result.error}" for result in failed[:5]]
    if len(asked) - diverged < needed:
        raise DivergedError("\n".join(lines), weights_of)
    lines.append("The same command resumes from the last committed round.")
    raise RunError("\n".join(lines))
