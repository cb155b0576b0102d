"""The results of a model that is being exported, and the threshold that follows from them."""

from dataclasses import dataclass

from fl_sim.export.description import Facts
from fl_sim.metrics.assessment import Assessment, MetricScores
from fl_sim.metrics.state import MetricState
from fl_sim.metrics.thresholds import OperatingPoint, at_threshold, operating_point
from fl_sim.privacy.statement import model_card_guarantee
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import SplitSizes
from fl_sim.runs.results.evaluation import (
    has_summed_tables,
)
from fl_sim.settings.layers import format_value
from fl_sim.tasks.registry import task_for
from fl_sim.utils.errors import InputError, suggestion
from fl_sim.utils.names import name_key

_TRAINING_SETTINGS = (
    "method",
    "method-args",
    "aggregator",
    "scope",
    "model",
    "weights",
    "head-init",
    "rounds",
    "local-epochs",
    "batch-size",
    "lr",
    "class-weights",
    "seed",
)
_GRADIENT_SETTINGS = {"aggregator", "rounds", "local-epochs", "batch-size", "lr"}
_MAX_SENSITIVITY_MARGIN = 15  # points by which its interval may reach below the requested value


@dataclass(frozen=True)
class ThresholdRequest:
    """The sensitivity, in percent, that a threshold should reach for the class `positive`."""

    sensitivity: float
    positive: str | None


@dataclass(frozen=True)
class ModelResults:
    """One model's results, and the images that they come from."""

    images: SplitSizes
    scored_on: str
    """Whose test images they are, in words for the card."""
    test: MetricState | None = None
    validation: MetricState | None = None
    noised_sizes: bool = False

    def facts(self, job: Job, point: OperatingPoint | None, privacy_unit: str) -> Facts:
        """Gather what the model card says of training, scores and privacy."""
        written = job.portable().settings.as_written()
        unused = _GRADIENT_SETTINGS if job.settings.method == "closed-form" else ()
        return Facts(
            training={
                key: format_value(written[key]) for key in _TRAINING_SETTINGS if key not in unused
            },
            clients=len(job.clients),
            images=self.images.model_copy(update={"class_counts": {}}),
            scored_on=self.scored_on,
            scores=self._scores(job, point),
            at_threshold=bool(point),
            noised_sizes=self.noised_sizes,
            privacy=model_card_guarantee(job, privacy_unit),
        )

    def warnings(self, job: Job, point: OperatingPoint | None) -> list[str]:
        warnings = []
        if self.test and has_summed_tables(job):
            warnings += self.test.task.card_warnings(self.test, job.classes)
        if job.settings.method_args.get("mixing") == "random":
            warnings.append("mixing=random draws anew, so no two predictions or scores will agree.")
        if point:
            warnings += _threshold_warnings(point)
        return warnings

    def choose_threshold(self, job: Job, request: ThresholdRequest) -> OperatingPoint:
        """Choose on validation images the threshold that reaches the requested sensitivity."""
        classes = job.classes
        task_for(job.settings).require_binary(len(classes))
        positive = request.positive or ""
        keys = [name_key(name) for name in classes]
        if name_key(positive) not in keys:
            problem = f"there is no class '{positive}'. " if positive else ""
            raise InputError(
                f"{problem}--positive names the class to detect. {suggestion('', classes)}"
            )
        label = keys.index(name_key(positive))
        if not (self.validation and self.validation.counts[label]):
            raise InputError(self._no_threshold_message(classes[label]))
        return operating_point(classes, label, request.sensitivity, self.validation, self.test)

    def _scores(self, job: Job, point: OperatingPoint | None) -> Assessment | MetricScores | None:
        if not (self.test and has_summed_tables(job)):
            return None
        test = self.test
        if point:
            test = at_threshold(test, job.classes.index(point.positive), point.threshold)
        return test.task.card_scores(test, job.classes)

    def _no_threshold_message(self, positive: str) -> str:
        start = "a threshold is chosen on validation images, and "
        if self.noised_sizes:
            return f"{start}sites with a privacy limit send too little of those. Export on a site."
        if self.validation or not self.images.n_val:
            return (
                f"{start}this model has none of '{positive}'. If its clients hold that class, "
                "train with a larger `val-fraction`."
            )
        return (
            f"{start}there are no results of this model on them. If each client changes the model, "
            "give --client. A run that is unfinished, or from release 0.1.0, kept none."
        )


def _threshold_warnings(point: OperatingPoint) -> list[str]:
    sensitivity = point.validation["sensitivity"]
    if not sensitivity or sensitivity.low >= point.wanted_sensitivity - _MAX_SENSITIVITY_MARGIN:
        return []
    return [
        f"the threshold rests on {point.validation_positives} validation images of "
        f"'{point.positive}', so its true sensitivity may be as low as {sensitivity.low:.0f}%."
    ]
