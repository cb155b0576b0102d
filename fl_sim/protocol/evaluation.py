"""What a client sends back after it has evaluated a model."""

from typing import Annotated, Any

from pydantic import Field, FiniteFloat

from fl_sim.protocol.privacy import NoisedTables
from fl_sim.protocol.record import Record
from fl_sim.protocol.volumes import VolumeForm
from fl_sim.utils import limits

MAX_SUBGROUPS_SENT = 20
"""A column with more values than this may name patients, so no real site reports by it."""

Scores = Annotated[dict[str, float | None], Field(max_length=64)]
"""The values of a task's metrics on one split of one client. An undefined one is None."""
MAX_LOGGED, MAX_LOGGED_NAME = 32, 64
Logged = Annotated[
    dict[Annotated[str, Field(max_length=MAX_LOGGED_NAME)], FiniteFloat],
    Field(max_length=MAX_LOGGED),
]
"""The values that a method has logged on one client, by name."""
Packed = dict[str, str]
"""A metric state's tables, as protocol/sums.py encodes them."""


class GroupSums(Record):
    """The metric states of some of a real site's examples."""

    patients: int = Field(ge=0)
    overall: Packed = Field(default_factory=dict)
    positive: Packed = Field(default_factory=dict)
    """The tables of the `positive` classes against the rest, if `overall` does not give them."""


class GroupScores(Record):
    """What a site with `min-count` sends in place of sums: scores with their intervals."""

    images: int = Field(ge=0)
    patients: int = Field(ge=0)
    estimates: dict[str, tuple[float, float, float]] = Field(max_length=64)
    compared: tuple[str, ...] = Field(max_length=64)
    """The scores that rest on enough patients to be compared with another subgroup's."""


_BY_VALUE = Field(max_length=MAX_SUBGROUPS_SENT)


def _by_column() -> Any:
    return Field(default_factory=dict, max_length=limits.SUBGROUP_COLUMNS)


class Details(Record):
    """A site's results on a split: for the `positive` classes, by patient and by subgroup."""

    labels: tuple[int, ...] = ()
    """The positive classes that they are for. A finished run may be reported with others."""
    everyone: GroupSums | None = None
    """It lacks `overall`, which is in the evaluation's `sums`."""
    by_patient: GroupSums | None = None
    subgroups: dict[str, Annotated[dict[str, GroupSums], _BY_VALUE]] = _by_column()
    scores: GroupScores | None = None
    subgroup_scores: dict[str, Annotated[dict[str, GroupScores], _BY_VALUE]] = _by_column()
    withheld: tuple[str, ...] = Field(default=(), max_length=limits.SUBGROUP_COLUMNS)
    """The columns of which the site has left out some subgroups, or all."""


class Evaluation(Record):
    """One client's scores, and the metric state from which the server pools them."""

    test: Scores | None = None
    val: Scores | None = None
    observed: dict[str, list[float]] = Field(default_factory=dict)
    """The method's own statistics. They cover all the test images, and never a single one."""
    logged: Logged = Field(default_factory=dict)
    warning: str = Field(default="", max_length=500)
    sums: dict[str, Packed] = Field(default_factory=dict)
    """The packed metric state of each split, from which scores over several clients follow."""
    details: dict[str, Details] = Field(default_factory=dict, max_length=2)
    volumes: VolumeForm | None = None
    """How the site has read its volumes for a model that `fl-sim evaluate` sent."""
    noised: dict[str, NoisedTables] = Field(default_factory=dict)
    """What a site with a privacy limit sends for each split, in place of all the other fields."""
