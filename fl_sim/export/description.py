"""The contents of an exported model's model.json."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from fl_sim import compat
from fl_sim.data.preprocessing import Preprocessing
from fl_sim.metrics.assessment import Assessment, MetricScores
from fl_sim.metrics.thresholds import OperatingPoint
from fl_sim.protocol.plan import SplitSizes
from fl_sim.protocol.record import Record
from fl_sim.settings.values import DicomDecoding

EXPORT_FORMAT = 2


def _distinct(classes: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(classes)) < max(1, len(classes)):
        raise ValueError("it should have one or more names, each once")
    return classes


_Pixels = Annotated[int, Field(ge=1)]


class Origin(Record):
    """The run and the round that a model comes from. Release 0.1.0 did not store them."""

    run: str | None = None
    round: int | None = None
    finished: bool | None = None
    """Whether that round is a finished run's last."""
    warnings: tuple[str, ...] = ()


class Facts(Record):
    """How a model was trained and how it scored, for its card."""

    training: dict[str, str]
    """The training settings, as they would be typed."""
    clients: int
    images: SplitSizes
    """The split sizes of the model's client, or of all the clients together."""
    noised_sizes: bool = False
    scored_on: str
    scores: Assessment | MetricScores | None
    at_threshold: bool = False
    """Whether the scores are at the operating point. Those of release 0.2.0 never did."""
    privacy: str = ""
    """The guarantee that holds for this model, if one does."""


class Description(Origin):
    """Everything that is needed to rebuild, use and describe a model, apart from its weights."""

    format: int = EXPORT_FORMAT
    date: str = ""
    release: str = ""
    """The date of the export, and this package's version. Older exports have neither."""
    method_code: str = ""
    model_code: str = ""
    classes: Annotated[tuple[str, ...], AfterValidator(_distinct)]
    stored_size: tuple[_Pixels, _Pixels]
    """The height and width at which training images were held, before resizing to `side`."""
    preprocessing: Preprocessing
    settings: dict[str, object]
    """The settings that decide the architecture, and how an image is read."""
    dicom_decoding: DicomDecoding = "linear"
    client: str
    phase: str
    clients: tuple[str, ...]
    """The run's clients, if the method has a part for each of them, and otherwise empty."""
    facts: Facts | None = None
    operating_point: OperatingPoint | None = None

    @model_validator(mode="after")
    def _has_its_positive_class(self) -> Self:
        point = self.operating_point
        if point and (len(self.classes) != 2 or point.positive not in self.classes):
            raise ValueError("the operating point's `positive` should be one of two classes")
        return self

    def stored(self) -> dict[str, object]:
        """Return the contents of model.json, in the oldest format that can express this model."""
        return compat.to_oldest_export_format(self.model_dump(mode="json"))
