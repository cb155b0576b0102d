"""The setting `subgroups`: the columns to report by, with cut points for those of numbers."""

import math
from typing import Annotated, NamedTuple, Self

from pydantic import BeforeValidator

from fl_sim.settings.values import as_number
from fl_sim.utils import limits
from fl_sim.utils.names import name_key


class SubgroupColumn(NamedTuple):
    """One item of the setting, such as `age:50:70`."""

    name: str
    cuts: tuple[float, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read an item, or raise a ValueError whose text follows the setting's name."""
        name, *points = (part.strip().strip("\"'") for part in text.split(":"))
        numbers = [as_number(point) for point in points]
        cuts = [number for number in numbers if number is not None and math.isfinite(number)]
        if not name or len(cuts) < len(points):
            raise ValueError("should look like sex,age:50:70, with decimal points in any number")
        if len(cuts) >= limits.SUBGROUPS:
            raise ValueError(f"has more than {limits.SUBGROUPS} ranges of {name}")
        return cls(name, tuple(sorted(set(cuts))))


def _items(value: object) -> object:
    given = value.split(",") if isinstance(value, str) else value
    if not isinstance(given, list | tuple):
        given = [given]
    items = [str(item).strip() for item in given if str(item).strip()]
    if len(items) > limits.SUBGROUP_COLUMNS:
        raise ValueError(f"names {len(items):,} columns; the limit is {limits.SUBGROUP_COLUMNS}")
    names = [name_key(SubgroupColumn.parse(item).name) for item in items]
    if len(set(names)) < len(names):
        raise ValueError("should name each column once")
    return items


Subgroups = Annotated[tuple[str, ...], BeforeValidator(_items)]
