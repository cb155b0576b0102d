"""Ranking the candidates on validation images. Nothing here reads a test image's result."""

from collections.abc import Collection

from fl_sim.metrics.auc import AUC
from fl_sim.protocol.plan import SERVER
from fl_sim.server.summary_metrics import mean_of_defined
from fl_sim.studies.sweep.results import Run


def name_of(run: Run) -> str:
    return f"{run.cell.method}, {run.cell.varied['scope']}"


def validation_score(run: Run) -> float | None:
    """Return the score that a candidate is chosen by."""
    metric = run.selection_metric
    by_party = {
        name: evaluation.val.get(metric.name)
        for name, evaluation in run.state.checkpoint.evaluations.items()
        if evaluation.val
    }
    if metric is AUC:
        # It is taken within clients. Across them, it rewards knowing which classes each one sees.
        weighted = [
            (run.plan.split_sizes[name].n_val, auc)
            for name, auc in by_party.items()
            if name != SERVER and auc is not None
        ]
        if weighted:
            return sum(size * auc for size, auc in weighted) / sum(size for size, _ in weighted)
    one_class = run.plan.one_class_clients
    if one_class and not metric.needs_every_class:
        # On a client with one class, a model that has learnt nothing is always right.
        scores = [score for name, score in by_party.items() if name not in one_class]
        if scores:
            return mean_of_defined(scores)
    score: float | None = run.val_score
    return score


def ranked(runs: list[Run], scopes: Collection[str]) -> list[Run]:
    """Sort the completed runs of these scopes: by fewest clients lost, and then by best score.

    A tie goes to training alone, since it is no reason to federate, and then to the earlier run.
    """
    keys = []
    for position, run in enumerate(runs):
        if run.status != "completed" or run.cell.varied["scope"] not in scopes:
            continue
        score = validation_score(run)
        if score is None:
            continue
        cost = -score if run.selection_metric.higher_is_better else score
        keys.append(
            (run.lost_clients, round(cost, 9), run.plan.settings.scope != "alone", position)
        )
    return [runs[position] for *_, position in sorted(keys)]
