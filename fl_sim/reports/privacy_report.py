"""The part of a run's report that a privacy officer reads."""

from fl_sim.methods.registry import fine_tunes
from fl_sim.privacy import statement
from fl_sim.protocol.plan import Plan
from fl_sim.protocol.privacy import Budget, Mechanism, NoisedSizes
from fl_sim.reports.page import Part, Prose
from fl_sim.reports.table_formats import Table


def privacy_parts(plan: Plan) -> list[Part]:
    settings = plan.settings
    promise = statement.guarantee(settings, plan.privacy_unit)
    promise = f"{promise} {statement.inherited_privacy(plan.job)}".strip()
    if not (settings.epsilon or settings.uses_secagg):
        if settings.scope == "federated":
            promise += (
                " The server sees each site's update, and updates can reveal training images."
            )
        return [Prose("Privacy", {"": [promise]})]
    sections = {
        "": [promise],
        "What is covered": statement.what_is_covered(plan),
        "What is outside the guarantee": statement.what_is_not_covered(plan, fine_tunes(settings)),
        "Whom it trusts": statement.trust_assumptions(plan),
    }
    rows = [
        [
            name,
            plan.job.unit_name(budget.unit),
            f"{budget.units:,}, noised" if name in plan.job.sizes else f"{budget.units:,}",
            f"{budget.epsilon:.3g}",
            f"{settings.delta:g}",
            _describe_budget(budget, plan.job.sizes.get(name)),
        ]
        for name, budget in plan.budgets.items()
    ]
    note = (
        "ε is for all the rounds in which the site was to train, so one that trained in fewer has "
        "spent less. Noise is the standard deviation, as a multiple of the most that one unit can "
        "add. Training, validation and test read different units, so each may spend the whole ε."
    )
    header = ["Site", "Unit", "Training units", "ε", "δ", "How"]
    return [Prose("Privacy", sections), Table("Privacy by site", header, rows, [note])]


def _describe_budget(budget: Budget, sizes: NoisedSizes | None) -> str:
    parts = [_describe_mechanism(mechanism) for mechanism in budget.mechanisms]
    if sizes and sizes.unpaid:
        parts.append(f"sizes with noise {sizes.noise:.4g}")
    for split, mechanisms in budget.scores.items():
        parts += [f"{split} scores: {_describe_mechanism(mechanism)}" for mechanism in mechanisms]
    return "; ".join(parts) or "it was never drawn to train"


def _describe_mechanism(mechanism: Mechanism) -> str:
    if (mechanism.steps, mechanism.rate) == (1, 1):
        return f"one release with noise {mechanism.noise:.4g}"
    return (
        f"{mechanism.steps:,} steps with noise {mechanism.noise:.4g}, "
        f"sampling rate {mechanism.rate:.4g}"
    )
