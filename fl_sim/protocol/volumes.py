"""What a set's volumes are like, which a model's later inputs are checked against."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, Self

from pydantic import Field

from fl_sim.protocol.record import Record
from fl_sim.settings.values import AXES
from fl_sim.utils.errors import InputError, listing, plural, with_and
from fl_sim.utils.names import name_key

MAX_CHANNEL_NAME = 32
ChannelName = Annotated[str, Field(max_length=MAX_CHANNEL_NAME)]
Modality = Literal["CT", "MR", "PT", "NM", "US", "other", "unknown"]
"""DICOM's code. A file that names none is CT if it has air, and otherwise unknown."""


class VolumeForm(Record):
    """The ways in which some volumes were read. Each set has every value that one of them has."""

    channels: int = Field(ge=1, le=3)
    channel_names: tuple[ChannelName, ...] = Field(default=(), max_length=3)
    """Their names in a dataset.json, if the data has one."""
    windowed: tuple[bool, ...] = Field(min_length=1, max_length=2)
    """True for the volumes that got a window as CT, and False for those scaled by percentiles."""
    modalities: tuple[Modality, ...] = Field(default=("unknown",), min_length=1, max_length=7)
    axes: tuple[int, ...] = Field(min_length=1, max_length=3)
    """The first axis of their slices."""
    per_example: tuple[int, int]
    """The fewest and the most volumes that one example has."""

    @classmethod
    def of_all(cls, forms: Iterable[tuple[str, "VolumeForm"]]) -> Self | None:
        """Join the forms of named files or sites, and refuse different numbers of channels."""
        names = {form: name for name, form in forms}
        by_channels = {form.channels: name for form, name in names.items()}
        if len(by_channels) > 1:
            counts = listing(f"{name} has {channels}" for channels, name in by_channels.items())
            raise InputError(f"the volumes differ in their number of channels: {counts}.")
        if not names:
            return None
        named = [form for form in names if form.channel_names]
        for form in named[1:]:
            named[0].require_same_order(form, names[form], names[named[0]])
        sizes = [size for form in names for size in form.per_example]
        return cls(
            channels=next(iter(by_channels)),
            channel_names=named[0].channel_names if named else (),
            windowed=tuple(sorted({one for form in names for one in form.windowed})),
            modalities=tuple(sorted({one for form in names for one in form.modalities})),
            axes=tuple(sorted({axis for form in names for axis in form.axes})),
            per_example=(min(sizes), max(sizes)),
        )

    @property
    def planes(self) -> str:
        return with_and([name for axis, name in enumerate(AXES) if axis in self.axes])

    def require_same_order(self, other: "VolumeForm", name: str, own_name: str) -> None:
        """Refuse channels of which one has its name at another position."""
        positions = {name_key(channel): at for at, channel in enumerate(self.channel_names)}
        if len(positions) < self.channels:  # missing or repeated names show no order
            return
        for at, channel in enumerate(other.channel_names):
            if at != positions.get(name_key(channel), at):
                raise InputError(
                    f"{name} has the channels {listing(other.channel_names)}, and {own_name} has "
                    f"{listing(self.channel_names)}. Number their files in the same order."
                )

    def differences(self, other: "VolumeForm", name: str) -> list[str]:
        """Warn of volumes that are unlike a model's own, or refuse those that it cannot take."""
        if other.channels != self.channels:
            raise InputError(
                f"{name} has {other.channels} {plural('channel', other.channels)}, and the model "
                f"was trained on {self.channels}. Give all of a case's files together, as "
                "case_0000 and case_0001, or one file with a fourth axis."
            )
        self.require_same_order(other, name, "the model")
        found = list(self._other_modalities(other))
        if not set(other.axes) <= set(self.axes):
            found.append(f"has {other.planes} slices, and the model was trained on {self.planes}")
        fewest, most = self.per_example
        unusual = [size for size in other.per_example if not fewest <= size <= most]
        if unusual:
            usual = str(most) if fewest == most else f"{fewest} to {most}"
            count = f"{unusual[0]} {plural('volume', unusual[0])}"
            found.append(f"has {count} in one bag, and the model was trained on {usual}")
        return [f"{name} {text}, so the result may be wrong." for text in found]

    def _other_modalities(self, other: "VolumeForm") -> Iterator[str]:
        new = set(other.modalities) - set(self.modalities)
        named = sorted(new - {"CT", "unknown"})
        if True in other.windowed and True not in self.windowed:
            yield "has CT, and the model was not trained on CT"
        is_unwindowed = False in other.windowed and False not in self.windowed
        if is_unwindowed or (new and self.modalities == ("CT",)):
            yield "was not recognized as CT, by its header or its air, and the model is for CT"
        elif named and "unknown" not in self.modalities:
            own = with_and(self.modalities)
            yield f"has the modality {with_and(named)}, and the model was trained on {own}"
