"""The best candidates. Nothing here reads a test image's result."""

from collections.abc import Collection

from fl_sim.protocol.plan import SERVER
from fl_sim.server.summary_metrics import mean_of_defined
from fl_sim.studies.sweep.results import Run


def name_of(run: Run) -> str:
    return f"{run.cell.method}, {run.cell.varied['scope']}"


def validation_score(run: Run) -> float | None:
    """The AUC is within clients: across them, it rewards knowing which classes each one sees."""
    areas = [
        (run.plan.split_sizes[name].n_val, area)
        for name, one in run.state.checkpoint.evaluations.items()
        if name != SERVER and one.val and (area := one.val.get("auc")) is not None
    ]
    if run.plan.settings.select_by == "auc" and areas:
        return sum(size * area for size, area in areas) / sum(size for size, _ in areas)
    if run.plan.one_class_clients and run.plan.settings.select_by in ("accuracy", "loss"):
        values = [
            one.val.get(run.plan.settings.select_by)
            for name, one in run.state.checkpoint.evaluations.items()
            if one.val and name not in run.plan.one_class_clients
        ]
        if values:
            return mean_of_defined(values)
    score: float | None = run.val_score
    return score


def ranked(runs: list[Run], scopes: Collection[str]) -> list[Run]:
    """The best first, of those that lost the fewest clients. A tie is no reason to federate."""
    keys = [
        (
            run.lost,
            round(score if run.plan.settings.select_by == "loss" else -score, 9),
            run.plan.settings.scope != "alone",
            position,
        )
        for position, run in enumerate(runs)
        if run.status == "completed"
        and run.cell.varied["scope"] in scopes
        and (score := validation_score(run)) is not None
    ]
    return [runs[position] for *_, position in sorted(keys)]
