"""The noise that keeps each client's whole run within `epsilon`."""

from fl_sim.methods.registry import fine_tunes
from fl_sim.privacy.statement import fine_tuning_warning
from fl_sim.protocol.plan import Plan, SplitSizes
from fl_sim.protocol.privacy import Budget, Mechanism
from fl_sim.training.model_runner import ModelRunner
from fl_sim.utils.errors import InputError, listing


def with_budgets(plan: Plan, runner: ModelRunner, trainers: dict[str, SplitSizes]) -> Plan:
    """Size each client's noise for the rounds in which it trains, unless the job has it already."""
    settings = plan.settings
    if not settings.epsilon:
        return plan
    # Most runs need no SciPy.
    from fl_sim.privacy.accounting import epsilon_of, least_noise
    from fl_sim.training.privacy_costs import rounds_trained, score_costs, training_costs

    rounds = rounds_trained(runner, list(trainers))

    def spent(name: str, mechanisms: tuple[Mechanism, ...]) -> float:
        sizes = plan.job.sizes.get(name)
        if sizes and sizes.unpaid:
            mechanisms = (*mechanisms, Mechanism(noise=sizes.noise, rate=1, steps=1))
        return epsilon_of(mechanisms, settings.delta)

    def costs(name: str, noise: float) -> tuple[Mechanism, ...]:
        return training_costs(runner, rounds[name], trainers[name].training_units, noise)

    def gradient_noise(name: str) -> float:
        counts = zip(plan.phases, rounds[name], strict=True)
        if not any(count and phase.trains for phase, count in counts):
            return 1
        try:
            return least_noise(lambda noise: spent(name, costs(name, noise)), settings.epsilon or 0)
        except ValueError as error:
            raise InputError(
                f"epsilon = {settings.epsilon:g} is too small to account for. Raise it."
            ) from error

    budgets, noises = {}, {}
    for name, held in trainers.items():
        noises[name] = plan.job.noise.get(name) or gradient_noise(name)
        mechanisms = costs(name, noises[name])
        scores = score_costs(runner, plan.limits[name]) if name in plan.limits else {}
        budgets[name] = Budget(
            unit="patient" if held.n_patients else "image",
            units=held.training_units,
            epsilon=max(spent(name, own) for own in (mechanisms, *scores.values())),
            mechanisms=mechanisms,
            scores=scores,
        )
    warnings = (
        *plan.warnings,
        *filter(
            None, [fine_tuning_warning(settings, fine_tunes(settings)), _weak_delta(plan, budgets)]
        ),
    )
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
