"""What a client sends back after it has evaluated a model."""

from typing import Annotated

from pydantic import Field

from fl_sim.protocol.privacy import NoisedTables
from fl_sim.protocol.record import Record

Scores = Annotated[dict[str, float | None], Field(max_length=64)]
"""The values of a task's metrics on one split of one client. An undefined one is None."""


class Evaluation(Record):
    """One client's scores, and the metric state from which the server pools them."""

    test: Scores | None = None
    val: Scores | None = None
    observed: dict[str, list[float]] = Field(default_factory=dict)
    """The method's own statistics. They cover all the test images, and never a single one."""
    warning: str = Field(default="", max_length=500)
    sums: dict[str, dict[str, str]] = Field(default_factory=dict)
    """The packed metric state of each split, from which scores over several clients follow."""
    noised: dict[str, NoisedTables] = Field(default_factory=dict)
    """What a site with a privacy limit sends for each split, in place of all the other fields."""
