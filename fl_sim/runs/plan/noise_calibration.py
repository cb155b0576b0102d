"""Calibrating the noise that keeps each client's whole run within `epsilon`."""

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
    # These are imported late, since most runs need no SciPy.
    from fl_sim.privacy.accounting import epsilon_of, least_noise
    from fl_sim.training.privacy_costs import rounds_trained, score_costs, training_costs

    rounds = rounds_trained(runner, list(trainers))

    def epsilon_spent(name: str, mechanisms: tuple[Mechanism, ...]) -> float:
        sizes = plan.job.sizes.get(name)
        if sizes and sizes.unpaid:
            mechanisms = (*mechanisms, Mechanism(noise=sizes.noise, rate=1, steps=1))
        return epsilon_of(mechanisms, settings.delta)

    def costs(name: str, noise: float) -> tuple[Mechanism, ...]:
        return training_costs(runner, rounds[name], trainers[name].training_units, noise)

    def gradient_noise(name: str) -> float:
        counts = zip(plan.phases, rounds[name], strict=True)
        if not any(count and phase.trains for phase, count in counts):
            return 1  # the client takes no gradient step, so any value would do
        try:
            return least_noise(
                lambda noise: epsilon_spent(name, costs(name, noise)), settings.epsilon or 0
            )
        except ValueError as error:
            raise InputError(
                f"epsilon = {settings.epsilon:g} is too small to account for. Raise it."
            ) from error

    budgets, noises = {}, {}
    for name, split_sizes in trainers.items():
        noises[name] = plan.job.noise.get(name) or gradient_noise(name)
        mechanisms = costs(name, noises[name])
        scores = score_costs(runner, plan.limits[name]) if name in plan.limits else {}
        budgets[name] = Budget(
            unit="patient" if split_sizes.n_patients else "image",
            units=split_sizes.training_units,
            epsilon=max(
                epsilon_spent(name, on_split) for on_split in (mechanisms, *scores.values())
            ),
            mechanisms=mechanisms,
            scores=scores,
        )
    new_warnings = [
        fine_tuning_warning(settings, fine_tunes(settings)),
        _delta_warning(plan, budgets),
    ]
    warnings = (*plan.warnings, *filter(None, new_warnings))
    job = plan.job.model_copy(update={"noise": noises})
    return plan.model_copy(update={"job": job, "budgets": budgets, "warnings": warnings})


def _delta_warning(plan: Plan, budgets: dict[str, Budget]) -> str:
    large = [name for name, budget in budgets.items() if budget.units * plan.settings.delta >= 1]
    if not large:
        return ""
    return (
        f"delta = {plan.settings.delta:g} is not below one over the number of units of "
        f"{listing(large)}, so it would allow some to be exposed outright. Lower it."
    )
