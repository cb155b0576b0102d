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
    """Numbers grew without bound. Training repeats to the bit, so the same command would too."""

    def __init__(self, text: str, weights_of: int) -> None:
        super().__init__(text)
        self.weights_of = weights_of
        """The round whose weights the clients were given."""


def _rounds_are_done(state: State) -> bool:
    return state.round >= state.plan.rounds


def _last_good(before: State, after: State) -> RetainedRound | None:
    """Weights are known to work once they are evaluated, or trained from as `before`'s were."""
    return None if after.checkpoint.evaluations else before.retain()


STOPPING_RULES: list[Callable[[State], bool]] = [_rounds_are_done, early_stopping.has_run_out]
RETENTION_RULES: dict[str, Callable[[State, State], RetainedRound | None]] = {
    LAST_GOOD: _last_good,
    CHOSEN: early_stopping.best_round,
}
"""From the states before and after a round, to the round to keep: either, or one kept already."""


def is_over(state: State) -> bool:
    return any(rule(state) for rule in STOPPING_RULES)


def reports_its_last_round(state: State) -> bool:
    return state.plan.round_info(state.round).final and CHOSEN not in state.checkpoint.retained


def is_concluded(state: State) -> bool:
    """Whether the run is over, and its models have had their final evaluation."""
    if reports_its_last_round(state):
        return state.checkpoint.final
    return is_over(state) and state.checkpoint.result is not None


def proven(state: State) -> State:
    """Its weights are known to work, so it needs no earlier round to go back to."""
    return state.noting(
        retained={k: v for k, v in state.checkpoint.retained.items() if k != LAST_GOOD}
    )


def with_retained_rounds(before: State, after: State) -> State:
    retained = {name: rule(before, after) for name, rule in RETENTION_RULES.items()}
    return after.noting(retained={name: one for name, one in retained.items() if one})


def require_quorum(
    plan: Plan, server_round: int, reports: dict[str, ClientResult], trained: bool
) -> None:
    """The server's own work must succeed, and that of `quorum` of the clients."""
    weights_of = server_round - trained
    if (own := reports.get(SERVER)) and own.error:
        raise DivergedError(
            f"round {server_round} diverged on the server: {own.error}.", weights_of
        )
    asked = [report for name, report in reports.items() if name != SERVER]
    failed = [report for report in asked if report.error]
    needed = max(1, math.ceil(round(plan.settings.quorum * len(asked), 9)))
    if (own and not asked) or (successes := len(asked) - len(failed)) >= needed:
        return
    diverged = sum(report.diverged for report in failed)
    if diverged == len(asked) > 1:  # what they have in common is to blame, and none of them
        raise DivergedError(
            f"the run diverged in round {server_round}: the model's numbers are huge or not "
            "finite on every client.",
            weights_of,
        )
    text = (
        f"in round {server_round}, {successes} of {len(asked)} clients "
        f"{'trained' if trained else 'were evaluated'}, below the quorum of {needed}:"
    ) + "".join(f"\n  {report.client}: {report.error}" for report in failed[:5])
    if len(asked) - diverged < needed:
        raise DivergedError(text, weights_of)
    raise RunError(f"{text}\nThe same command resumes from the last committed round.")
