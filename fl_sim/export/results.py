"""The results of a model that is being exported, and the threshold that follows from them."""

from dataclasses import dataclass, replace

from fl_sim.metrics.assessment import PositiveScores, assess_positive
from fl_sim.metrics.breakdown import ScoreOptions
from fl_sim.metrics.noised import is_noised
from fl_sim.metrics.positive import Positive
from fl_sim.metrics.state import MetricState, Predictions, Threshold
from fl_sim.metrics.thresholds import OperatingPoint, at_threshold, operating_point
from fl_sim.models.export_format import Facts, Recalibration
from fl_sim.privacy.statement import model_card_guarantee
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import SplitSizes
from fl_sim.runs.results.evaluation import has_summed_tables
from fl_sim.settings.fields import validate
from fl_sim.settings.layers import format_value
from fl_sim.tasks.registry import score_options, task_for
from fl_sim.utils.errors import InputError, listing, suggestion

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
    "backbone-lr",
    "class-weights",
    "seed",
)
_GRADIENT_SETTINGS = {"aggregator", "rounds", "local-epochs", "batch-size", "lr"}
_MAX_SENSITIVITY_MARGIN = 15  # points by which its interval may reach below the requested value
_MIN_CALIBRATING = 10  # validation images of each class
_MORE_VALIDATION = "If its clients hold that class, train with a larger `val-fraction`."


@dataclass(frozen=True)
class ExportRequest:
    """What `fl-sim export` is asked to fit on validation images."""

    sensitivity: float | None = None
    """The sensitivity, in percent, that a threshold should reach."""
    positive: str | None = None
    """The classes that it is for, in place of the run's `positive`."""
    recalibrate: bool = False

    @property
    def changes(self) -> str:
        """Name what makes the model's predictions differ from the run's, or return ""."""
        asked = {"threshold": self.sensitivity, "recalibration": self.recalibrate}
        return " and ".join(name for name, is_asked in asked.items() if is_asked)

    def applied_to(self, job: Job) -> Job:
        if self.positive is None:
            return job
        positive = validate({"positive": self.positive}).positive
        settings = job.settings.model_copy(update={"positive": positive})
        return job.model_copy(update={"settings": settings})


@dataclass(frozen=True)
class ModelResults:
    """One model's results, and the images that they come from."""

    images: SplitSizes
    scored_on: str
    """Whose test images they are, in words for the card."""
    test: MetricState | None = None
    validation: MetricState | None = None
    noised_sizes: bool = False
    positive_test: MetricState | None = None
    positive_validation: MetricState | None = None
    """These two are real sites' sums for the `positive` classes, which their others cannot give."""
    recalibration: Recalibration | None = None

    def facts(self, job: Job, point: OperatingPoint | None, privacy_unit: str) -> Facts:
        """Gather what the model card says of training, scores and privacy."""
        settings, options = job.settings, score_options(job)
        written = job.portable().settings.as_written()
        unused = _GRADIENT_SETTINGS if settings.method == "closed-form" else ()
        test, at_point = self._test_at(options, point)
        if not has_summed_tables(job):
            test = None
        grade_metrics = options.grade_metrics if test else ()
        return Facts(
            training={
                key: format_value(written[key])
                for key in _TRAINING_SETTINGS
                if key in written and key not in unused
            },
            clients=len(job.clients),
            images=self.images.model_copy(update={"class_counts": {}}),
            scored_on=self.scored_on,
            scores=test.task.card_scores(test, job.classes) if test else None,
            at_threshold=at_point,
            noised_sizes=self.noised_sizes,
            privacy=model_card_guarantee(job, privacy_unit, bool(self.recalibration)),
            epsilon=settings.epsilon if privacy_unit else None,
            delta=settings.delta if privacy_unit else None,
            on_sites=bool(settings.federation),
            positive=self._positive_scores(options, point),
            grade_scores={metric.name: metric.estimate(test) for metric in grade_metrics if test},
            recalibration=self.recalibration,
        )

    def warnings(self, job: Job, point: OperatingPoint | None) -> list[str]:
        warnings = []
        if self.test and has_summed_tables(job):
            warnings += self.test.task.card_warnings(self.test, job.classes)
        if job.settings.method_args.get("mixing") == "random":
            warnings.append("mixing=random draws anew, so no two predictions or scores will agree.")
        if point:
            warnings += _threshold_warnings(point)
        before, after = (self.recalibration and self.recalibration.test_errors) or (None, None)
        if before is not None and after is not None and round(after, 1) > round(before, 1):
            warnings.append(
                f"recalibration raised the calibration error on the test images, from {before:.1f} "
                f"to {after:.1f}. On few images, that can be chance."
            )
        if self.recalibration and self.validation:
            counts = zip(job.classes, self.validation.counts, strict=True)
            rare = [f"{name} ({count})" for name, count in counts if count < _MIN_CALIBRATING]
            if rare:
                warnings.append(
                    f"the recalibration rests on few validation images of {listing(rare)}, so "
                    "those classes' probabilities may still be far off."
                )
        return warnings

    def choose_threshold(self, job: Job, sensitivity: float) -> OperatingPoint:
        """Choose on validation images the threshold that reaches a sensitivity."""
        task_for(job.settings).require_threshold()
        positive = score_options(job).positive
        if not positive:
            raise InputError(f"--positive names the class to detect. {suggestion('', job.classes)}")
        validation = _state_for(positive, self.validation, self.positive_validation)
        if self.validation and not validation:
            raise InputError(
                f"the sites sent no sums for {positive.words} against the rest, since the run had "
                "another `positive`, or none. Export on a site."
            )
        if not validation and (self.images.n_val or self.noised_sizes):
            raise InputError(self.why_no_validation("a threshold is chosen"))
        if not (validation and validation.counts[positive.label]):
            raise InputError(
                "a threshold is chosen on validation images, and this model has none of "
                f"'{positive.words}'. {_MORE_VALIDATION}"
            )
        test = _state_for(positive, self.test, self.positive_test)
        if is_noised(test):
            test = None
        return operating_point(positive.words, positive.label, sensitivity, validation, test)

    def why_no_validation(self, purpose: str) -> str:
        start = f"{purpose} on validation images, and "
        if self.noised_sizes:
            return f"{start}sites with a privacy limit send too little of those. Export on a site."
        if self.validation:
            return f"{start}real sites send only sums of those. Export on a site."
        if not self.images.n_val:
            return f"{start}this model has none. Train with a `val-fraction`."
        return (
            f"{start}there are no results of this model on them. If each client changes the model, "
            "give --client. A run that is unfinished, or from release 0.1.0, kept none. For a run "
            "on real sites, export on a site."
        )

    def _test_at(
        self, options: ScoreOptions, point: OperatingPoint | None
    ) -> tuple[MetricState | None, bool]:
        """Return the test results, and whether they could be moved to the threshold."""
        test, positive = self.test, options.positive
        if not (test and point and positive) or is_noised(test):
            return test, False
        if isinstance(test, Predictions):
            return replace(test, threshold=Threshold(positive.labels, point.threshold)), True
        if positive.merged_task:
            return test, False
        return at_threshold(test, positive.label, point.threshold), True

    def _positive_scores(
        self, options: ScoreOptions, point: OperatingPoint | None
    ) -> PositiveScores | None:
        positive = options.positive
        state = _state_for(positive, self.test, self.positive_test) if positive else None
        if not (positive and state) or (point and is_noised(state)):
            return None
        if positive.label not in state.classes_with_auc():  # it could be 100 without skill
            return None
        if point:
            state = at_threshold(state, positive.label, point.threshold)
        return assess_positive(state, positive, options.prevalence)


def _state_for(
    positive: Positive, state: MetricState | None, sent: MetricState | None
) -> MetricState | None:
    return (positive.state_of(state) if state else None) or sent


def _threshold_warnings(point: OperatingPoint) -> list[str]:
    sensitivity = point.validation["sensitivity"]
    if not sensitivity or sensitivity.low >= point.wanted_sensitivity - _MAX_SENSITIVITY_MARGIN:
        return []
    return [
        f"the threshold rests on {point.validation_positives} validation images of "
        f"'{point.positive}', so its true sensitivity may be as low as {sensitivity.low:.0f}%."
    ]
