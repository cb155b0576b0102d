"""What model.json says of an exported model."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from fl_sim.data.preprocessing import Preprocessing
from fl_sim.metrics.assessment import Assessment, MetricScores
from fl_sim.metrics.thresholds import OperatingPoint
from fl_sim.protocol.plan import SplitSizes
from fl_sim.protocol.record import Record
from fl_sim.settings.values import DicomDecoding

EXPORT_FORMAT = 2
LATER_KEYS = {"task", "window"}
"""Settings that format 1 lacks. They are stored only if they are not at their defaults."""


def _distinct(classes: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(classes)) < max(1, len(classes)):
        raise ValueError("it should have one or more names, each once")
    return classes


_Side = Annotated[int, Field(ge=1)]


class Origin(Record):
    """Where a model comes from. Release 0.1.0 did not say."""

    run: str | None = None
    round: int | None = None
    finished: bool | None = None
    """Whether that round is a finished run's last."""
    warnings: tuple[str, ...] = ()


class Facts(Record):
    """For the model card: how it was trained, and how it fared."""

    training: dict[str, str]
    """Settings, as they would be typed."""
    clients: int
    images: SplitSizes
    """Of whoever it was scored on."""
    noised_sizes: bool = False
    scored_on: str
    scores: Assessment | MetricScores | None
    at_threshold: bool = False
    """Whether the scores go by the operating point. Those of release 0.2.0 never did."""
    privacy: str = ""
    """The guarantee that holds for this model, if one does."""


class Description(Origin):
    format: int = EXPORT_FORMAT
    date: str = ""
    release: str = ""
    """When, and by which version of this package, it was exported. Until 0.2.0, none said."""
    method_code: str = ""
    model_code: str = ""
    classes: Annotated[tuple[str, ...], AfterValidator(_distinct)]
    stored_size: tuple[_Side, _Side]
    """The height and width at which training images were held, before resizing to `side`."""
    preprocessing: Preprocessing
    settings: dict[str, object]
    """Those that decide the architecture, and how an image is read."""
    dicom_decoding: DicomDecoding = "linear"
    client: str
    phase: str
    clients: tuple[str, ...]
    """For a method with a part for each client; otherwise empty."""
    facts: Facts | None = None
    operating_point: OperatingPoint | None = None

    @model_validator(mode="after")
    def _has_its_positive_class(self) -> Self:
        point = self.operating_point
        if point and (len(self.classes) != 2 or point.positive not in self.classes):
            raise ValueError("the operating point's `positive` should be one of two classes")
        return self

    @property
    def oldest_format(self) -> int:
        """A reader of format 1 would ignore these, and so give other answers."""
        is_newer = self.operating_point or self.settings.keys() & LATER_KEYS
        return 2 if is_newer or self.preprocessing.interpolation != "bilinear" else 1

    def stored(self) -> dict[str, object]:
        # Programs pass format 1's `preprocessing` on as arguments, so it gets no further key.
        newer = {"preprocessing": {"interpolation"}} if self.oldest_format == 1 else None
        return self.model_dump(mode="json", exclude=newer) | {"format": self.oldest_format}
