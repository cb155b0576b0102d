"""What the server and the sites exchange for differential privacy and secure aggregation."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from fl_sim.protocol.record import Record

Unit = Literal["image", "patient"]
"""What a privacy guarantee protects."""
Noise = Annotated[float, Field(ge=0.001)]
"""A noise multiplier: a standard deviation, divided by the most that one unit can add."""


class Mechanism(Record):
    """Gaussian noise on a sum over units, of which each is included with the probability `rate`."""

    noise: Noise
    rate: float = Field(gt=0, le=1)
    steps: int = Field(ge=1)


Costs = dict[str, tuple[Mechanism, ...]]
"""The mechanisms that read each split."""


class Budget(Record):
    """The privacy cost of a whole run for one client."""

    unit: Unit
    units: int
    epsilon: float
    mechanisms: tuple[Mechanism, ...]
    """The mechanisms of training."""
    scores: Costs = Field(default_factory=dict)
    """The mechanisms of the noised scores, on a site with a privacy limit."""


class Limit(Record):
    """The terms of a site whose policy has `epsilon`."""

    epsilon: float
    order: int = Field(ge=2, le=4096)
    """The order of its Rényi filter."""
    renyi_left: float
    """The Rényi divergence that the filter still allows."""
    unit: Unit
    test_fraction: float
    val_fraction: float
    exact_scores: bool
    allows_shared_noise: bool


class NoisedSizes(Record):
    """A site's numbers of units in each split, with noise."""

    train: int = Field(ge=1)
    val: int = Field(ge=0)
    test: int = Field(ge=1)
    noise: Noise
    unpaid: bool = False
    """Whether the run that asked for them must pay for them out of its epsilon."""


class NoisedTables(Record):
    """The tables of metrics/noised_tables.py for one split, flattened and with noise."""

    noise: Annotated[Noise, Field(le=1e9)]
    tables: dict[str, list[Annotated[float, Field(ge=-1e15, le=1e15)]]]


class Offer(Record):
    """A site's public key for one run's secure aggregation, signed with its long-term key."""

    signer: str = Field(pattern="^[0-9a-f]{64}$")
    key: str = Field(pattern="^[0-9a-f]{64}$")
    signature: str = Field(pattern="^[0-9a-f]{128}$")


def merged(mechanisms: Iterable[Mechanism]) -> tuple[Mechanism, ...]:
    """Join the mechanisms that have the same noise and rate, by adding their steps."""
    steps = Counter[tuple[float, float]]()
    for mechanism in mechanisms:
        steps[mechanism.noise, mechanism.rate] += mechanism.steps
    return tuple(Mechanism(noise=noise, rate=rate, steps=n) for (noise, rate), n in steps.items())
