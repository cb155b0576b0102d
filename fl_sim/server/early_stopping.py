"""Stopping when the validation score has ceased to gain, and reporting the round that was best."""

from fl_sim.server.state import CHOSEN, RetainedRound, State
from fl_sim.server.summary_metrics import validation_scores
from fl_sim.server.totals import validation_score
from fl_sim.tasks.registry import task_for


def has_run_out(state: State) -> bool:
    best, patience = state.checkpoint.retained.get(CHOSEN), state.plan.settings.patience
    return bool(best and patience and best.notes["misses"] >= patience)


def best_round(before: State, after: State) -> RetainedRound | None:
    """Keep the best round of the last phase, or the solved model that it starts from."""
    plan, best = after.plan, before.checkpoint.retained.get(CHOSEN)
    in_last = plan.phase_at(after.round)[0] is plan.phases[-1]
    starts_last = after.round == plan.rounds - plan.phases[-1].rounds
    if not plan.phases[-1].trains and after.round < plan.rounds:  # the model is not solved yet
        return best
    counts = in_last or (starts_last and not plan.phase_at(after.round)[0].trains)
    if not (plan.chooses_round and counts) or (score := validation_score(after)) is None:
        return best
    merit = (
        score
        if task_for(plan.settings).selection_metric(plan.settings).higher_is_better
        else -score
    )
    # Losing a client can raise a score, so a round must not have lost more to be better.
    clients = len(validation_scores(after.checkpoint.evaluations))
    if best is None or (clients, merit) > (best.notes["clients"], best.notes["merit"]):
        return after.retain(merit=merit, clients=clients, misses=0)
    misses = best.notes["misses"] + 1
    return best.model_copy(update={"notes": best.notes | {"misses": misses}})
