"""A run's privacy, for an officer to read."""

from fl_sim.privacy import statement
from fl_sim.protocol.plan import Budget, Plan
from fl_sim.reports.page import Part, Prose
from fl_sim.reports.table_formats import Table


def privacy_parts(plan: Plan) -> list[Part]:
    settings, promise = plan.settings, statement.promise(plan.settings, plan.privacy_unit)
    if not (settings.epsilon or settings.is_masked):
        seen = "The server sees each site's update, and updates can reveal training images."
        return [
            Prose(
                "Privacy", {"": [f"{promise} {seen}" if settings.scope == "federated" else promise]}
            )
        ]
    sections = {
        "": [promise],
        "What is covered": statement.covered(settings),
        "What is outside the guarantee": statement.outside(settings),
        "Whom it trusts": statement.trusted(settings),
    }
    rows = [
        [name, one.unit, f"{one.units:,}", f"{one.epsilon:.3g}", f"{settings.delta:g}", _how(one)]
        for name, one in plan.budgets.items()
    ]
    note = (
        "ε is for all the planned rounds, so a site that trained in fewer has spent less. Noise is "
        "the standard deviation, as a multiple of the most that one unit can add."
    )
    header = ["Site", "Unit", "Training units", "ε", "δ", "How"]
    return [Prose("Privacy", sections), Table("Privacy by site", header, rows, [note])]


def _how(budget: Budget) -> str:
    return "; ".join(
        f"one release with noise {one.noise:.4g}"
        if (one.steps, one.rate) == (1, 1)
        else f"{one.steps:,} steps with noise {one.noise:.4g}, sampling rate {one.rate:.4g}"
        for one in budget.mechanisms
    )
