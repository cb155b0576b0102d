"""What a site has spent and reserved over all runs, and whether another run fits its limit.

A release is one noised output of the site, and a unit is the image or patient that is protected.
The three splits hold different units, so each is added up by itself under the same limit.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from filelock import FileLock
from pydantic import BaseModel, Field, NonNegativeFloat

from fl_sim.io.files import read_record, write_json, writing
from fl_sim.privacy import renyi
from fl_sim.protocol.privacy import Costs, Mechanism, NoisedSizes
from fl_sim.protocol.record import Record

LEDGER_FORMAT = 2
ROUNDING = 1e-6
SPLITS = ("train", "val", "test")


class Account(Record):
    """What one run has spent and reserved. Format 1 stored only the first six fields."""

    unit: str
    epsilon: NonNegativeFloat = 0
    delta: NonNegativeFloat = 0
    mechanisms: tuple[Mechanism, ...] = ()
    """The mechanisms that training has used."""
    releases: tuple[str, ...] = ()
    """The ids of the charges, which the log of what was sent repeats."""
    shares_noise: bool = False
    """Whether its epsilon relies on the other sites' shares of the noise too."""
    scores: Costs = Field(default_factory=dict)
    """The mechanisms that noised scores have used."""
    reserved: Costs = Field(default_factory=dict)
    """The mechanisms that the run may still use."""
    declared: NonNegativeFloat = 0
    """The `epsilon` with which it was admitted."""
    terms: str = ""
    """A hash of all that was admitted. It is empty if no limit has admitted the run."""
    split: str = ""
    """The id of the site's own split. It is empty if the run's settings made the split."""
    ended: bool = False

    @property
    def used(self) -> Costs:
        return {"train": self.mechanisms, **self.scores}

    @property
    def total(self) -> Costs:
        """The mechanisms that the run has used or reserved."""
        return {name: (*self.used.get(name, ()), *self.reserved.get(name, ())) for name in SPLITS}

    @property
    def is_empty(self) -> bool:
        return not any(self.total.values())


class SizeRelease(Record):
    """One release of the site's sizes, which reads all three splits."""

    id: str
    sizes: NoisedSizes
    epsilon: NonNegativeFloat
    source: str
    """A keyed hash of the exact sizes, by which a change in the data is noticed."""
    run: str = ""
    """The run that pays for it, once one has been admitted."""

    @property
    def mechanism(self) -> Mechanism:
        return Mechanism(noise=self.sizes.noise, rate=1, steps=1)


class Ledger(BaseModel):
    """The contents of ledger.json."""

    format: int = LEDGER_FORMAT
    id: str = ""
    """A secret by which this machine tells its own ledger from one that was copied over it."""
    order: int | None = Field(default=None, ge=2, le=4096)
    """The Rényi filter's order, which is fixed when a limit first spends anything."""
    runs: dict[str, Account] = Field(default_factory=dict)
    sizes: list[SizeRelease] = Field(default_factory=list)

    @classmethod
    def read(cls, file: Path) -> Self:
        return read_record(file, cls, LEDGER_FORMAT) if file.exists() else cls()

    @classmethod
    @contextmanager
    def editing(cls, file: Path) -> Iterator[Self]:
        """Yield the ledger under a lock, and store any change unless the block raises."""
        with writing(file), FileLock(file.with_suffix(".lock")):
            ledger = cls.read(file)
            before = ledger.model_dump(mode="json")
            yield ledger
            after = ledger.model_dump(mode="json")
            if after != before:
                write_json(file, after | {"format": LEDGER_FORMAT})

    def release_ids(self) -> set[str]:
        of_runs = {release for account in self.runs.values() for release in account.releases}
        return of_runs | {release.id for release in self.sizes}

    def order_for(self, limit: float) -> int:
        """Return the filter's order, or the best order for the limit if none is fixed yet."""
        return self.order or renyi.best_order(limit)

    def sizes_paid_by(self, run: str) -> tuple[Mechanism, ...]:
        return tuple(release.mechanism for release in self.sizes if run and release.run == run)

    def spent(self, limit: float | None, split: str) -> tuple[float, float]:
        """Return the epsilon and delta spent: their sum, or the Rényi filter's if that is less.

        `split` is the id of the site's present split.
        """
        charged = {run: account for run, account in self.runs.items() if account.releases}
        sizes = [release for release in self.sizes if release.run not in charged]
        epsilon = sum(account.epsilon for account in charged.values())
        epsilon += sum(release.epsilon for release in sizes)
        delta = sum(account.delta for account in charged.values()) + renyi.TOTAL_DELTA * len(sizes)
        order = self.order_for(limit) if limit else self.order
        if order is None:
            return epsilon, delta
        filtered = self._divergence(order, split, with_reserved=False) + renyi.overhead(order)
        return (filtered, renyi.TOTAL_DELTA) if filtered < epsilon else (epsilon, delta)

    def renyi_left(self, limit: float, split: str) -> float:
        """Return the Rényi divergence that is neither used nor reserved."""
        order = self.order_for(limit)
        return limit - renyi.overhead(order) - self._divergence(order, split, with_reserved=True)

    def epsilon_left(self, limit: float, split: str) -> float:
        """Compute the largest epsilon that one more closed-form run may ask, rounded down."""
        from fl_sim.privacy.accounting import gaussian_epsilon  # most commands need no SciPy

        if not self.sizes and all(account.is_empty for account in self.runs.values()):
            return limit
        shift = math.sqrt(2 * max(0, self.renyi_left(limit, split)) / self.order_for(limit))
        return math.floor(100 * gaussian_epsilon(shift, renyi.TOTAL_DELTA)) / 100

    def admits(self, run: str, limit: float, split: str) -> bool:
        """Say whether the limit holds if a run, already in the ledger, uses all that it reserved.

        The filter overstates a single run, so a first run is judged by its own epsilon. Runs that
        all began without a limit, or under fl-sim 0.2.0, may finish under the plain sum of epsilons
        that admitted them.
        """
        if self.renyi_left(limit, split) >= -ROUNDING:
            return True
        account = self.runs[run]
        others = [other for name, other in self.runs.items() if name != run and not other.is_empty]
        if any(release.run != run for release in self.sizes):
            return False
        if others and any(other.split for other in (account, *others)):
            return False
        earlier = sum(other.declared if other.reserved else other.epsilon for other in others)
        return earlier + account.declared <= limit + ROUNDING

    def end(self, run: str, keep: tuple[str, ...] = ()) -> None:
        """Close a run for good, and free its reservation except for the splits in `keep`."""
        if run not in self.runs:
            return
        account = self.runs[run]
        kept = {split: cost for split, cost in account.reserved.items() if split in keep}
        self.runs[run] = account.model_copy(update={"reserved": kept, "ended": True})
        if not (account.releases or kept):  # the next run can pay for the sizes instead
            self.sizes = [
                release.model_copy(update={"run": ""}) if release.run == run else release
                for release in self.sizes
            ]

    def _divergence(self, order: int, split: str, with_reserved: bool) -> float:
        """Add up each split's Rényi divergence over all runs, and return the greatest."""
        totals = dict.fromkeys(SPLITS, 0.0)
        for account in self.runs.values():
            costs = account.total if with_reserved else account.used
            by_split = {name: renyi.divergence(costs.get(name, ()), order) for name in SPLITS}
            is_moved = not split or account.split != split  # a unit may have been in any split
            for name in SPLITS:
                totals[name] += max(by_split.values()) if is_moved else by_split[name]
        sizes = renyi.divergence((release.mechanism for release in self.sizes), order)
        return sizes + max(totals.values())
