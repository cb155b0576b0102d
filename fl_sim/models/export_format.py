"""The contents of an exported model's model.json."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from fl_sim import compat
from fl_sim.data.preprocessing import Preprocessing
from fl_sim.io.files import read_record
from fl_sim.metrics.assessment import AnyScores, PositiveScores
from fl_sim.metrics.rates import Rates
from fl_sim.metrics.state import Threshold
from fl_sim.metrics.thresholds import OperatingPoint
from fl_sim.protocol.job import ExampleKind
from fl_sim.protocol.lineage import Ancestor
from fl_sim.protocol.plan import SplitSizes
from fl_sim.protocol.record import Record
from fl_sim.protocol.volumes import VolumeForm
from fl_sim.settings.values import DicomDecoding
from fl_sim.utils.errors import InputError

EXPORT_FORMAT = 3
DESCRIPTION_FILE = "model.json"
WEIGHTS_FILE = "model.safetensors"
NEW_SITE = "The new site"
"""What an onboarded model was `scored_on`."""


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


class Recalibration(Record):
    """The change that was made to a model's logits, so that its probabilities fit some images."""

    images: int
    """The number of validation images that it was fitted on."""
    scale: float
    offsets: tuple[float, ...]
    test_errors: tuple[float, float] | None = None
    """The calibration error on the test images, before and after."""


class Facts(Record):
    """How a model was trained and how it scored, for its card."""

    training: dict[str, str]
    """The training settings, as they would be typed."""
    clients: int
    images: SplitSizes
    """The split sizes of the model's client, or of all the clients together."""
    noised_sizes: bool = False
    scored_on: str
    scores: AnyScores | None
    at_threshold: bool = False
    """Whether the scores are at the operating point. Those of release 0.2.0 never did."""
    privacy: str = ""
    """The guarantee that holds for this model, if one does."""
    epsilon: float | None = None
    delta: float | None = None
    on_sites: bool = False
    """These three are of its own run. Release 0.2.0 stored only the sentence."""
    positive: PositiveScores | None = None
    grade_scores: Rates = Field(default_factory=dict)
    recalibration: Recalibration | None = None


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
    examples: ExampleKind = "image"
    volumes: VolumeForm | None = None
    client: str
    phase: str
    clients: tuple[str, ...]
    """The run's clients, if the method has a part for each of them, and otherwise empty."""
    facts: Facts | None = None
    operating_point: OperatingPoint | None = None
    positive: tuple[str, ...] = ()
    """The classes that count as disease. Release 0.2.0 had only the operating point's."""
    declared_classes: bool = False
    """Whether a user listed the classes, so that a label that is a number means one of them."""
    ancestors: tuple[Ancestor, ...] = ()

    @model_validator(mode="after")
    def _has_its_positive_class(self) -> Self:
        point = self.operating_point
        if point and not (self.positive_classes and set(self.positive_classes) < set(self.classes)):
            raise ValueError("the operating point's `positive` should be one of two classes")
        if set(self.positive) - set(self.classes):
            raise ValueError("`positive` should list some of the classes")
        return self

    @property
    def input_settings(self) -> dict[str, object]:
        """The settings that would give a run this model's preprocessing."""
        pixels = self.preprocessing
        # Without `slices`, DICOM files would be read as images of their own.
        slices = {"slices": self.settings.get("slices", "all")} if self.examples == "volume" else {}
        return slices | {
            "image_size": pixels.side,
            "mean": pixels.mean,
            "std": pixels.std,
            "interpolation": pixels.interpolation,
            "dicom_decoding": self.dicom_decoding,
        }

    @property
    def positive_classes(self) -> tuple[str, ...]:
        point = self.operating_point
        return (point.positive,) if point and len(self.classes) == 2 else self.positive

    @property
    def threshold(self) -> Threshold | None:
        if not self.operating_point:
            return None
        labels = tuple(sorted(map(self.classes.index, self.positive_classes)))
        return Threshold(labels, self.operating_point.threshold)

    def as_ancestor(self) -> Ancestor:
        facts = self.facts
        return Ancestor(
            run=self.run or "",
            round=self.round,
            method=str(self.settings.get("method")),
            is_export=True,
            is_onboarded=bool(facts and facts.scored_on == NEW_SITE),
            on_sites=bool(facts and facts.on_sites),
            has_noise=bool(
                facts and (facts.epsilon or (facts.privacy and self.release == "0.2.0"))
            ),
            epsilon=facts.epsilon if facts else None,
            delta=facts.delta if facts else None,
        )

    def stored(self) -> dict[str, object]:
        """Return the contents of model.json, in the oldest format that can express this model."""
        return compat.to_oldest_export_format(self.model_dump(mode="json"))


def read_description(folder: Path) -> Description:
    if not (folder / DESCRIPTION_FILE).is_file():
        raise InputError(
            f"{folder} is not an exported model: it has no {DESCRIPTION_FILE}. "
            "`fl-sim export` makes one."
        )
    return read_record(folder / DESCRIPTION_FILE, Description, EXPORT_FORMAT)
