"""Charging a run's releases to a site's ledger. Every epsilon is computed from the actual noise."""

from collections import Counter
from collections.abc import Iterable

from fl_sim.privacy.accounting import epsilon_of
from fl_sim.privacy.renyi import TOTAL_DELTA
from fl_sim.protocol.job import Job
from fl_sim.protocol.privacy import Costs, Mechanism, merged
from fl_sim.site.privacy_ledger import ROUNDING, Account, Ledger
from fl_sim.utils.errors import InputError


class OverspentError(InputError):
    """A release does not fit in what its run has declared or reserved."""


def charge(
    ledger: Ledger, job: Job, split: str, cost: Mechanism, release: str, is_limited: bool
) -> None:
    """Add one release to the run's account, unless it is there already.

    Under a privacy limit it must have been reserved. Otherwise it must fit in the run's own
    epsilon.
    """
    account = ledger.runs[job.run_id]
    if release in account.releases:
        return
    used = account.used | {split: merged([*account.used.get(split, ()), cost])}
    reserved = dict(account.reserved)
    if is_limited:
        if without([cost], reserved.get(split, ())):
            raise OverspentError("the run has used all that it reserved on this site")
        reserved[split] = without(reserved[split], [cost])
    else:
        require_declared(ledger, job, used)
    delta = min(job.settings.delta, TOTAL_DELTA)  # a larger one would make the noise look cheaper
    update = {
        "epsilon": _epsilon(ledger, job, used, delta),
        "delta": delta,
        "mechanisms": used.pop("train"),
        "scores": used,
        "reserved": {name: rest for name, rest in reserved.items() if rest},
        "releases": (*account.releases, release),
    }
    ledger.runs[job.run_id] = account.model_copy(update=update)


def with_reservation(account: Account, planned: Costs) -> Account:
    """Reserve whatever part of a run's planned cost it has not used yet."""
    reserved = {}
    for split, mechanisms in planned.items():
        unused = without(mechanisms, account.used.get(split, ()))
        if unused:
            reserved[split] = unused
    return account.model_copy(update={"reserved": reserved})


def require_declared(ledger: Ledger, job: Job, costs: Costs) -> None:
    """Raise an OverspentError if the costs exceed the epsilon that the run declares."""
    declared = job.settings.epsilon or 0
    total = _epsilon(ledger, job, costs, job.settings.delta)
    if total > declared + ROUNDING:
        raise OverspentError(
            f"its noise would bring the run's epsilon to {total:.3g}, over the {declared:g} that "
            "it declares"
        )


def without(mechanisms: Iterable[Mechanism], taken: Iterable[Mechanism]) -> tuple[Mechanism, ...]:
    """Subtract the steps of `taken` from the mechanisms that have the same noise and rate."""
    steps = Counter({(one.noise, one.rate): one.steps for one in merged(mechanisms)})
    steps -= Counter({(one.noise, one.rate): one.steps for one in merged(taken)})
    return tuple(Mechanism(noise=noise, rate=rate, steps=n) for (noise, rate), n in steps.items())


def _epsilon(ledger: Ledger, job: Job, costs: Costs, delta: float) -> float:
    """Return the epsilon of the most expensive split, since each unit is in only one."""
    sizes = ledger.sizes_paid_by(job.run_id)
    return max(epsilon_of([*sizes, *mechanisms], delta) for mechanisms in costs.values())
