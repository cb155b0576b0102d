"""Enforcing a site's privacy limit: refusing runs, releasing noised sizes and reserving costs."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fl_sim.privacy.accounting import gaussian_epsilon
from fl_sim.privacy.gaussian import add_noise, size_noise, whole_noise
from fl_sim.privacy.renyi import TOTAL_DELTA
from fl_sim.privacy.secure_random import KEY_BYTES, Stream
from fl_sim.privacy.statement import shares_noise
from fl_sim.protocol.job import Job
from fl_sim.protocol.privacy import Costs, Limit, Mechanism, NoisedSizes
from fl_sim.site.charging import OverspentError, charge, require_declared, with_reservation
from fl_sim.site.earlier_runs import runs_joined
from fl_sim.site.policy import Policy, RefusalError
from fl_sim.site.privacy_ledger import ROUNDING, SPLITS, Account, Ledger, SizeRelease
from fl_sim.site.split import Listed, sizes_source
from fl_sim.site.state import SiteState
from fl_sim.site.stored_replies import new_release_id
from fl_sim.training.model_runner import ModelRunner
from fl_sim.training.privacy_costs import rounds_trained, score_costs, training_costs
from fl_sim.utils.seeds import digest

_MUCH_NOISIER = 4
"""Stored sizes are replaced if they have this many times the noise that a run would give them."""


@dataclass(frozen=True)
class SiteBudget:
    """A site's privacy budget, as it applies to one job."""

    state: SiteState
    policy: Policy
    listed: Listed
    job: Job
    """The job as the server sent it."""
    name: str

    @property
    def epsilon(self) -> float:
        assert self.policy.epsilon
        return self.policy.epsilon

    def limit(self, ledger: Ledger) -> Limit:
        """Return the terms of the limit, which the server needs to plan the run."""
        split = self.listed.split
        return Limit(
            epsilon=self.epsilon,
            order=ledger.order_for(self.epsilon),
            renyi_left=ledger.renyi_left(self.epsilon, split.id),
            unit=split.unit,
            test_fraction=split.test_fraction,
            val_fraction=split.val_fraction,
            exact_scores=self.policy.exact_scores,
            allows_shared_noise=self.policy.shared_noise,
        )

    def epsilon_left(self, ledger: Ledger) -> float:
        """Compute the largest epsilon that this run may ask, including any sizes it pays for."""
        if self._is_payable(self._usable_sizes(ledger)):
            ledger = ledger.model_copy(update={"sizes": ledger.sizes[:-1]})
        return ledger.epsilon_left(self.epsilon, self.listed.split.id)

    def require_room(self, ledger: Ledger) -> None:
        """Refuse a run that cannot fit, before approval is asked and before sizes are released."""
        settings = self.job.settings
        asked = gaussian_epsilon(1 / whole_noise(settings), TOTAL_DELTA)
        if (settings.epsilon or 0) > self.epsilon or asked > self.epsilon_left(ledger) + ROUNDING:
            raise self._refusal(ledger, f"this run asks {settings.epsilon:g}")

    def release_sizes(self) -> SizeRelease:
        """Return the stored noised sizes, or else release new ones and charge for them."""
        with self.state.editing_ledger() as ledger:
            release = self._usable_sizes(ledger)
            if release is None:
                release = self._new_sizes()
                ledger.order = ledger.order_for(self.epsilon)
                ledger.sizes.append(release)
        sizes = release.sizes.model_copy(update={"unpaid": self._is_payable(release)})
        return release.model_copy(update={"sizes": sizes})

    def reserve(self, runner: ModelRunner, training_units: int) -> None:
        """Bind the run to its terms and reserve its whole cost, or check an earlier reservation."""
        job, split = self.job, self.listed.split
        if not job.run_id or self.name not in job.noise:
            raise RefusalError("needs a run's id and its noise, to reserve its cost.")
        if shares_noise(job, self.name) and not self.policy.shared_noise:
            raise RefusalError("has shared-noise = false, and this run would share its noise.")
        rounds = [phase.rounds for phase in runner.phases.values()]
        terms = digest(job.terms(), rounds, job.noise[self.name])
        with self.state.editing_ledger() as ledger:
            before = ledger.model_copy(deep=True)
            account = ledger.runs.get(job.run_id, Account(unit=split.unit, split=split.id))
            if account.terms not in ("", terms) or account.split not in ("", split.id):
                raise RefusalError("binds a run to its terms, and this run's have changed.")
            if account.ended:
                return
            if not account.terms:
                self._claim_sizes(ledger)
                planned = self._planned_costs(runner, ledger, training_units)
                update = {"terms": terms, "declared": job.settings.epsilon}
                update["shares_noise"] = account.shares_noise or shares_noise(job, self.name)
                account = with_reservation(account, planned).model_copy(update=update)
            ledger.order = ledger.order_for(self.epsilon)
            ledger.runs[job.run_id] = account
            require_declared(ledger, job, account.total)
            if not ledger.admits(job.run_id, self.epsilon, split.id):
                raise self._refusal(before, f"this run, at {account.declared:g}, costs more")

    def had_same_split(self, runs: Iterable[str]) -> bool:
        """Say whether those of the runs that the site joined were all under its present split."""
        accounts = self.state.read_ledger().runs
        return all(
            run in accounts and accounts[run].split == self.listed.split.id
            for run in runs_joined(self.state, runs)
        )

    def charge_query(self, terms: str, splits: Sequence[str], release: str = "") -> list[str]:
        """Charge one release of the query's whole epsilon to each split, and return the ids.

        Without a `release`, it only checks that there is room.
        """
        job, split = self.job, self.listed.split
        cost = Mechanism(noise=whole_noise(job.settings), rate=1, steps=1)
        ids = [f"{release}-{name}" for name in splits]
        with self.state.editing_ledger() as stored:
            ledger = stored if release else stored.model_copy(deep=True)
            account = ledger.runs.get(job.run_id)
            if account and account.terms != terms:
                raise RefusalError("binds a request to its terms, and this one's have changed.")
            if account:
                if release and not all(one.startswith(release) for one in account.releases):
                    raise OverspentError("the request has been answered already")
                return list(account.releases)
            before = ledger.model_copy(deep=True)
            ledger.order = ledger.order_for(self.epsilon)
            ledger.runs[job.run_id] = Account(
                unit=split.unit,
                split=split.id,
                terms=terms,
                declared=job.settings.epsilon or 0,
                reserved=dict.fromkeys(splits, (cost,)),
            )
            if not ledger.admits(job.run_id, self.epsilon, split.id):
                raise self._refusal(before, f"this request asks {job.settings.epsilon:g}")
            for name, release_id in zip(splits, ids, strict=True):
                charge(ledger, job, name, cost, release_id, is_limited=True)
            ledger.end(job.run_id)
        return ids

    def _planned_costs(self, runner: ModelRunner, ledger: Ledger, training_units: int) -> Costs:
        trained = rounds_trained(runner, [self.name])[self.name]
        planned = score_costs(runner, self.limit(ledger))
        noise = self.job.noise[self.name]
        planned["train"] = training_costs(runner, trained, training_units, noise)
        return planned

    def _claim_sizes(self, ledger: Ledger) -> None:
        """Check that the run uses sizes that this site released, and charge it any unpaid ones."""
        if self.job.run_id in ledger.runs:  # it began without a limit, on exact sizes
            return
        stated = self.job.sizes.get(self.name)
        for index, release in enumerate(ledger.sizes):
            if stated and release.sizes == stated.model_copy(update={"unpaid": False}):
                if stated.unpaid and not release.run:
                    ledger.sizes[index] = release.model_copy(update={"run": self.job.run_id})
                return
        raise RefusalError("needs a run to go by the sizes that this site has released.")

    @cached_property
    def _source(self) -> str:
        return sizes_source(self.state, self.listed)

    def _usable_sizes(self, ledger: Ledger) -> SizeRelease | None:
        """Return the last released sizes, unless the data has changed or they are too noisy."""
        if not ledger.sizes or ledger.sizes[-1].source != self._source:
            return None
        is_too_noisy = ledger.sizes[-1].sizes.noise > _MUCH_NOISIER * size_noise(self.job.settings)
        return None if is_too_noisy else ledger.sizes[-1]

    def _is_payable(self, release: SizeRelease | None) -> bool:
        """Say whether this run should pay for the sizes.

        Sizes that were noised for a far larger epsilon would take too much of this run's.
        """
        if release is None or release.run:
            return False
        return release.sizes.noise >= size_noise(self.job.settings) / 2

    def _new_sizes(self) -> SizeRelease:
        noise, exact = size_noise(self.job.settings), self.listed.inventory.sizes()
        counts = np.array([exact[split] for split in SPLITS])
        noised = add_noise(counts, noise, 1, Stream(os.urandom(KEY_BYTES)))
        train, val, test = (max(1, round(count)) for count in noised.tolist())
        if not self.listed.split.val_fraction:
            val = 0
        return SizeRelease(
            id=new_release_id(),
            sizes=NoisedSizes(train=train, val=val, test=test, noise=noise),
            epsilon=gaussian_epsilon(1 / noise, TOTAL_DELTA),
            source=self._source,
        )

    def _refusal(self, ledger: Ledger, cost: str) -> RefusalError:
        reason = f". {self.epsilon_left(ledger):g} is left, and {cost}."
        held = [
            run
            for run, account in ledger.runs.items()
            if account.reserved and run != self.job.run_id
        ]
        if held:
            reason += (
                f" The unfinished run {held[0]} has reserved some. Finish it, or have the site end "
                f"it with `fl-sim stop KIT --run {held[0][:8]}`."
            )
        return self.policy.over_limit(reason)
