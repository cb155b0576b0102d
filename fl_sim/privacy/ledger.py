"""What a site has spent, over all runs. It computes each figure from the noise itself.

Runs add up plainly. That is not the tightest bound, but it holds however the server chooses each.
"""

from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from fl_sim.basics.errors import InputError
from fl_sim.basics.files import read_record, write_json
from fl_sim.privacy.statement import shares_noise
from fl_sim.protocol.plan import Mechanism, Record
from fl_sim.settings.fields import Settings

LEDGER_FORMAT = 1
MOST_DELTA = 1e-5
"""A larger one would make the same noise look cheaper."""
ROUNDING = 1e-6


class Account(Record):
    """One run's."""

    unit: str
    epsilon: float = 0
    delta: float = 0
    mechanisms: tuple[Mechanism, ...] = ()
    releases: tuple[str, ...] = ()
    shares_noise: bool = False
    """If so, its epsilon counts the other sites' shares of the noise too."""


class _Book(Record):
    format: int = LEDGER_FORMAT
    runs: dict[str, Account] = Field(default_factory=dict)


@dataclass(frozen=True)
class Ledger:
    file: Path

    def accounts(self) -> dict[str, Account]:
        return read_record(self.file, _Book, LEDGER_FORMAT).runs if self.file.exists() else {}

    def spent(self, apart_from: str | None = None) -> float:
        return sum(one.epsilon for run, one in self.accounts().items() if run != apart_from)

    def priced(
        self, run: str, release: str, unit: str, cost: Mechanism, settings: Settings
    ) -> Account:
        """The run's account with one more release, unless it has that one or cannot afford it."""
        from fl_sim.privacy.accounting import epsilon_of, merged  # `status` needs no SciPy

        account = self.accounts().get(run, Account(unit=unit))
        if release in account.releases:
            return account
        mechanisms, delta = merged([*account.mechanisms, cost]), min(settings.delta, MOST_DELTA)
        if (total := epsilon_of(mechanisms, settings.delta)) > (settings.epsilon or 0) + ROUNDING:
            raise InputError(
                f"this round would bring the run's epsilon to {total:.3g}, over the "
                f"{settings.epsilon:g} that it declares"
            )
        return Account(
            unit=unit,
            epsilon=epsilon_of(mechanisms, delta),
            delta=delta,
            mechanisms=mechanisms,
            releases=(*account.releases, release),
            shares_noise=shares_noise(settings),
        )

    def enter(self, run: str, account: Account) -> None:
        write_json(self.file, _Book(runs=self.accounts() | {run: account}).model_dump(mode="json"))
