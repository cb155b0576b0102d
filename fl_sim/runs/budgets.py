"""The noise that keeps each client's whole run within `epsilon`."""

from functools import partial

from fl_sim.basics.errors import InputError, listing
from fl_sim.privacy.statement import about_tuning
from fl_sim.protocol.plan import Budget, Holding, Mechanism, Plan
from fl_sim.training.workbench import Workbench


def with_budgets(plan: Plan, bench: Workbench, trainers: dict[str, Holding]) -> Plan:
    """As though each client were sampled in every round."""
    settings = plan.settings
    if not settings.epsilon:
        return plan
    from fl_sim.privacy.accounting import epsilon_of, least_noise, merged

    def costs(units: int, noise: float) -> tuple[Mechanism, ...]:
        phases = [
            (bench.cost(phase, units, noise), phase.rounds) for phase in bench.phases.values()
        ]
        return merged(one.model_copy(update={"steps": one.steps * n}) for one, n in phases)

    def spent(units: int, noise: float) -> float:
        return epsilon_of(costs(units, noise), settings.delta)

    budgets, noises = {}, {}
    for name, held in trainers.items():
        units = held.n_patients or held.n_train
        try:
            by_gradient = any(not phase.solves for phase in plan.phases)
            noises[name] = (
                least_noise(partial(spent, units), settings.epsilon) if by_gradient else 1
            )
        except ValueError as error:
            raise InputError(
                f"epsilon = {settings.epsilon:g} is too small to account for. Raise it."
            ) from error
        budgets[name] = Budget(
            unit="patient" if held.n_patients else "image",
            units=units,
            epsilon=spent(units, noises[name]),
            mechanisms=costs(units, noises[name]),
        )
    warnings = (*plan.warnings, *filter(None, [about_tuning(settings), _weak_delta(plan, budgets)]))
    job = plan.job.model_copy(update={"noise": noises})
    return plan.model_copy(update={"job": job, "budgets": budgets, "warnings": warnings})


def _weak_delta(plan: Plan, budgets: dict[str, Budget]) -> str:
    if not (
        large := [name for name, one in budgets.items() if one.units * plan.settings.delta >= 1]
    ):
        return ""
    return (
        f"delta = {plan.settings.delta:g} is not below one over the number of units of "
        f"{listing(large)}, so it would allow some to be exposed outright. Lower it."
    )
