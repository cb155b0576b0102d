"""Early stopping: ending a run whose validation score has stopped improving, at its best round."""

from fl_sim.server.state import CHOSEN, RetainedRound, State
from fl_sim.server.summary_metrics import validation_scores
from fl_sim.server.totals import validation_score
from fl_sim.tasks.registry import task_for


def patience_is_exhausted(state: State) -> bool:
    best = state.checkpoint.retained.get(CHOSEN)
    patience = state.plan.settings.patience
    if best is None or not patience:
        return False
    return best.notes["misses"] >= patience


def best_round(before: State, after: State) -> RetainedRound | None:
    """Return the best round so far, with the number of evaluations that have missed it since."""
    best = before.checkpoint.retained.get(CHOSEN)
    score = validation_score(after) if _may_be_chosen(after) else None
    if score is None:
        return best
    settings = after.plan.settings
    metric = task_for(settings).selection_metric(settings)
    merit = score if metric.higher_is_better else -score
    # Losing a client can raise a score, so a round must not have lost more to be better.
    clients = len(validation_scores(after.checkpoint.evaluations))
    if best is None or (clients, merit) > (best.notes["clients"], best.notes["merit"]):
        return after.retain(merit=merit, clients=clients, misses=0)
    misses = best.notes["misses"] + 1
    return best.model_copy(update={"notes": best.notes | {"misses": misses}})


def _may_be_chosen(state: State) -> bool:
    """Say whether the round is in the last phase, or made the solved model that it starts from."""
    plan = state.plan
    last_phase = plan.phases[-1]
    if not plan.chooses_round:
        return False
    if not last_phase.trains and state.round < plan.rounds:  # the model is not solved yet
        return False
    phase, _ = plan.phase_at(state.round)
    precedes_last_phase = state.round == plan.rounds - last_phase.rounds
    return phase is last_phase or (precedes_last_phase and not phase.trains)
