"""The base class of single-label and multi-label classification.

A decision is one choice that the model makes: an image's class, or a yes or no for one of its
labels. The outcomes of a class are its true and false positives and negatives.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fl_sim.aggregation.closed_form import ClosedFormHead
from fl_sim.aggregation.dp_ridge import DpRidge
from fl_sim.data.cache import ImageCache
from fl_sim.data.checks import classes as class_checks
from fl_sim.data.partitions.samples import TEST
from fl_sim.data.selections import ClientData, label_codes, require_known_classes, unknown_classes
from fl_sim.metrics.accuracy import ACCURACY, BALANCED_ACCURACY, MACRO_F1
from fl_sim.metrics.assessment import AnyScores, Assessment, assess_classifier
from fl_sim.metrics.auc import AUC
from fl_sim.metrics.calibration import CALIBRATION_ERROR
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.metric import LOSS, Metric, Shapes
from fl_sim.metrics.noised import NoisedState, is_noised
from fl_sim.metrics.noised_tables import ClassLayout
from fl_sim.metrics.rates import rates_by_class
from fl_sim.metrics.results import EvaluationResults
from fl_sim.metrics.state import MetricState, Predictions, Threshold
from fl_sim.metrics.thresholds import OperatingPoint
from fl_sim.protocol.job import ExampleKind, Job
from fl_sim.protocol.plan import Plan
from fl_sim.settings.fields import Settings
from fl_sim.tasks.comparison import ClassifierComparison
from fl_sim.tasks.task import Columns, Task
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError, listing, suggestion
from fl_sim.utils.names import name_key

if TYPE_CHECKING:
    from torch import Tensor

    from fl_sim.reports.page import Part
    from fl_sim.reports.score_report import ScoreReport
    from fl_sim.reports.table_formats import Table

_MAX_CLASSES_WITH_TABLES = 1000
_MAX_PROBABILITY_COLUMNS = 100


class Classification(Task):
    """A task whose model gives a logit for each class."""

    metrics = (ACCURACY, LOSS, BALANCED_ACCURACY, MACRO_F1, AUC)

    comparison = ClassifierComparison()
    exact_tables = "confusion matrices and histograms of probabilities"
    noised_tables = "counts of right and wrong answers, a confusion matrix and histograms"
    has_closed_form_head = True
    gives_probabilities = True

    head_type: ClassVar[type[ClosedFormHead]]
    activation: ClassVar[str]
    """The name of the function from logits to probabilities."""
    decision_step: ClassVar[str]
    """The last step from an image to its prediction, on a model card."""
    score_notes: ClassVar[tuple[str, ...]] = ()
    """What a reader of the table of scores must know."""
    recall_outcomes: ClassVar[tuple[tuple[str, str], ...]]
    """The right and the wrong outcome of each recall: ("tp", "fn") is a class's sensitivity."""

    # From logits to predictions

    @abstractmethod
    def probabilities(self, logits: "Tensor") -> "Tensor":
        """Apply the activation."""

    @abstractmethod
    def log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Apply the activation and the logarithm, in float64."""

    @abstractmethod
    def log_odds(self, logits: np.ndarray) -> np.ndarray:
        """Give each class's log odds. They keep apart the probabilities that round to 1."""

    @abstractmethod
    def predict(self, logits: np.ndarray) -> np.ndarray:
        """Make predictions, in the form of the targets."""

    @abstractmethod
    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Make the same predictions from probabilities."""

    @abstractmethod
    def confidence(self, probabilities: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the probability of each image's prediction."""

    @abstractmethod
    def label_text(self, label: np.ndarray, classes: Sequence[str]) -> str:
        """Write one image's target or prediction, as a manifest would."""

    @abstractmethod
    def mistake_log_confidence(self, predictions: Predictions) -> np.ndarray:
        """Return the log probability of each image's most confident wrong decision, if any."""

    # Counting

    @abstractmethod
    def has_class(self, labels: np.ndarray, label: int) -> np.ndarray:
        """Mark the images whose targets or predictions have one class."""

    @abstractmethod
    def choices_per_decision(self, n_classes: int) -> int:
        """Count the options of one decision. Guessing picks the right one once in so many."""

    @abstractmethod
    def confusion_shape(self, n_classes: int) -> tuple[int, ...]:
        """Return the shape of the confusion table, whose last two axes are true and predicted."""

    @abstractmethod
    def confusion(
        self,
        predicted: np.ndarray,
        labels: np.ndarray,
        n_classes: int,
        weights: np.ndarray | None = None,
    ) -> np.ndarray:
        """Count the confusion table. With `weights`, each image counts for its weight."""

    @abstractmethod
    def outcomes(self, confusion: np.ndarray) -> np.ndarray:
        """Turn a confusion table into each class's tp, fn, fp and tn."""

    @abstractmethod
    def count_outcomes(
        self, predicted: np.ndarray, labels: np.ndarray, n_classes: int
    ) -> np.ndarray:
        """Count each class's tp, fn, fp and tn, without building a confusion table."""

    @abstractmethod
    def right_and_wrong(self, outcomes: np.ndarray) -> np.ndarray:
        """Count the right decisions and the wrong ones."""

    @abstractmethod
    def calibration_pairs(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities whose calibration is measured, and whether each came true."""

    def predicted_as(self, row: np.ndarray, classes: Sequence[str]) -> dict[str, int]:
        """Name the classes that one class's images were taken for, from its confusion row."""
        return {}

    def roc_classes(self, n_classes: int) -> list[int]:
        """List the classes that need an ROC curve. With two classes, the second's is enough."""
        return [1] if self.is_binary(n_classes) else list(range(n_classes))

    # Confidence intervals

    @abstractmethod
    def recalls(self, state: MetricState) -> np.ndarray:
        """List the recalls that the balanced accuracy averages.

        Each row is a class, and the columns of `outcomes` that are right and wrong for that recall.
        """

    @abstractmethod
    def recall_groups(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each decision is right, and the index of the recall that it belongs to."""

    @abstractmethod
    def recall_variance_inflation(self, recalls: int) -> float:
        """Bound the factor by which correlation raises the variance of a mean of recalls."""

    @abstractmethod
    def mean_recall_variance(self, state: MetricState, if_independent: float) -> float:
        """Correct the variance of the balanced accuracy for recalls that are correlated."""

    @abstractmethod
    def auc_variance_inflation(self, n_classes: int) -> float:
        """Bound the factor by which correlation raises the variance of a mean of AUCs."""

    @abstractmethod
    def is_above_chance(self, auc: Estimate, states: Sequence[MetricState]) -> bool:
        """Test whether the clients' AUC is above a half."""

    @abstractmethod
    def minority_patients(self, states: Sequence[MetricState], within_sites: bool) -> float:
        """Count the patients outside the commonest class, of each client or of them all."""

    # Sensitivities for differential privacy

    @abstractmethod
    def confusion_l2_sensitivity(self, n_classes: int) -> float:
        """Bound the L2 norm of what one image adds to the confusion table."""

    @abstractmethod
    def histogram_l2_divisors(self, n_classes: int) -> tuple[float, float]:
        """Return divisors for the ROC histograms of the negatives and of the positives.

        Once they are divided by these, one image adds at most 1 to the histograms' L2 norm.
        """

    # Reports

    @abstractmethod
    def confusion_section(self, state: MetricState, classes: Sequence[str]) -> "Part":
        """Show the confusion table."""

    @abstractmethod
    def describe_decision(self, at_threshold: bool) -> str:
        """Say how the predictions of a table by class were made."""

    @abstractmethod
    def calibration_axis_label(self, classes: Sequence[str]) -> str:
        """Label the axis of a reliability curve."""

    @abstractmethod
    def describe_hits(self, hits: int, total: int) -> str:
        """Say how many of the images' classes a model has found."""

    @abstractmethod
    def useless_result_warnings(
        self, overall: MetricState, clients: Mapping[str, MetricState], plan: Plan
    ) -> list[str]:
        """Warn of a useless result, from exact counts."""

    # The rest is the same for all of them.

    def output_names(self, images: ImageCache, settings: Settings) -> tuple[str, ...]:
        classes = settings.classes or tuple(images.classes)
        self.check_labels(images, classes, settings.data, settings)
        if len(classes) < 2:
            raise InputError(
                f"{settings.data} has only the class '{classes[0]}'. Classifying needs two or more."
            )
        return classes

    def check_output_names(self, names: Sequence[str]) -> None:
        if len(names) < 2:
            raise InputError("classes should have two or more names, each once.")

    def check_labels(
        self, images: ImageCache, classes: Sequence[str], origin: str, settings: Settings
    ) -> None:
        require_known_classes(images, classes, origin, settings)

    def split_diagnostics(
        self,
        images: ImageCache,
        clients: dict[str, ClientData],
        classes: tuple[str, ...],
        settings: Settings,
    ) -> Iterator[Diagnostic]:
        yield from class_checks.diagnose_class_names(classes)
        too_many = class_checks.diagnose_class_counts(images)
        yield from too_many
        if too_many:  # all the rest would follow from that
            return
        has_predefined_test = TEST in images.samples(settings.keep_splits).splits
        yield from class_checks.diagnose_split_classes(clients, classes, has_predefined_test)
        if settings.has_named_clients:
            held = {name: _classes_held(data, classes) for name, data in clients.items()}
            yield from class_checks.diagnose_site_classes(held)
        yield from self.client_diagnostics(clients, classes, settings)

    def client_diagnostics(
        self, clients: dict[str, ClientData], classes: tuple[str, ...], settings: Settings
    ) -> Iterator[Diagnostic]:
        """Yield this task's own diagnostics about the simulated clients."""
        return iter(())

    def describe_outputs(self, names: Sequence[str]) -> str:
        return f"in {len(names):,} classes: {listing(names, most=16)}"

    def closed_form_head(self, job: Job) -> ClosedFormHead:
        if job.settings.epsilon:
            return DpRidge.for_job(job)
        return self.head_type.of(job.settings)

    @property
    def reported_metrics(self) -> tuple[Metric, ...]:
        return ACCURACY, BALANCED_ACCURACY, AUC

    @property
    def metrics_with_tables(self) -> tuple[Metric, ...]:
        return ACCURACY, AUC, CALIBRATION_ERROR

    @property
    def selectable_metrics(self) -> tuple[Metric, ...]:
        return (*self.reported_metrics, LOSS)

    def chance_loss(self, n_classes: int) -> float:
        return float(np.log(self.choices_per_decision(n_classes)))

    def table_shapes(self, outputs: int) -> Shapes:
        return super().table_shapes(outputs) if outputs <= _MAX_CLASSES_WITH_TABLES else {}

    def per_client_tables(self) -> tuple[str, ...]:
        return ("confusion",)

    def noised_layout(self, n_classes: int) -> ClassLayout:
        return ClassLayout(self, n_classes)

    def overall(self, state: MetricState, classes: Sequence[str]) -> dict[str, Any]:
        per_class = {
            name: {"sensitivity": _percent(tp, tp + fn), "specificity": _percent(tn, tn + fp)}
            for name, (tp, fn, fp, tn) in zip(classes, state.outcomes, strict=True)
        }
        by_class = {"confusion": state.table("confusion").tolist(), "per_class": per_class}
        return super().overall(state, classes) | by_class

    def overall_by_class(self, state: MetricState, classes: Sequence[str]) -> dict[str, Any]:
        if isinstance(state, NoisedState) and "confusion" not in state.tables:
            return {"confusion": None, "per_class": None}
        per_class = {
            name: {key: _value(rates[key]) for key in ("sensitivity", "specificity")}
            for name, rates in zip(classes, rates_by_class(state), strict=True)
        }
        return {"confusion": state.table("confusion").tolist(), "per_class": per_class}

    def assess(self, state: MetricState, classes: Sequence[str]) -> Assessment:
        return assess_classifier(state, classes)

    def result_warnings(
        self, overall: MetricState, clients: Mapping[str, MetricState], plan: Plan
    ) -> list[str]:
        warnings = self.useless_result_warnings(overall, clients, plan)
        if not isinstance(overall, NoisedState):
            return warnings
        # Noised counts cannot show which classes are never predicted, only a gain over chance.
        metric = BALANCED_ACCURACY if "confusion" in overall.tables else ACCURACY
        score = metric.estimate(overall)
        if not score or score.low <= 100 / self.choices_per_decision(len(plan.job.classes)):
            warnings.append(
                "the noised scores cannot show that the model does better than guessing. Each "
                "site can see its own exact scores, with `fl-sim report KIT`."
            )
        return warnings

    def evaluation_warnings(self, state: MetricState, classes: Sequence[str]) -> list[str]:
        warnings = self.card_warnings(state, classes)
        auc = AUC.estimate(state)
        if auc and auc.low <= 50:
            warnings.append(
                "these images cannot show that the model does better than guessing: its AUC is "
                f"{auc.value:.1f} ({auc.low:.1f} to {auc.high:.1f})."
            )
        never = [] if is_noised(state) else np.array(classes)[state.never_predicted()].tolist()
        if never:
            warnings.append(f"the model never predicts {listing(never)}, which these images have.")
        absent = [] if is_noised(state) else np.array(classes)[state.counts == 0].tolist()
        if absent and state.classes_with_auc():
            warnings.append(f"no image is of {listing(absent)}, so no score says anything of that.")
        return warnings

    def positive_labels(
        self, names: Sequence[str], classes: Sequence[str], is_declared: bool
    ) -> tuple[int, ...]:
        """Find the classes that `positive` names, in their own order."""
        for label, name in enumerate(classes):  # a class's own name may have a comma in it
            if list(map(name_key, name.split(","))) == list(map(name_key, names)):
                return (label,)
        for name in unknown_classes(names, classes, is_declared):
            raise InputError(
                f"there is no class '{name}' for `positive`. {suggestion(name, classes)}"
            )
        return tuple(sorted(label_codes(tuple(classes), tuple(names)).tolist()))

    def subgroup_metrics(self, classes: Sequence[str]) -> tuple[Metric, ...]:
        return ACCURACY, AUC

    def prediction_columns(
        self,
        logits: "Tensor",
        classes: Sequence[str],
        threshold: Threshold | None = None,
        with_probabilities: bool = False,
        positive: Sequence[str] = (),
    ) -> Columns:
        # A confident model's threshold can lie within 1e-7 of 1, which float32 could not resolve.
        probabilities = self.probabilities(logits.double()).numpy()
        predicted = threshold.decide(probabilities) if threshold else self.decide(probabilities)
        columns: Columns = {
            "label": [self.label_text(label, classes) for label in predicted],
            "confidence": _rounded(self.confidence(probabilities, predicted)),
        }
        if len(positive) > 1:
            summed = probabilities[:, [classes.index(name) for name in positive]].sum(axis=1)
            is_called = summed >= (threshold.probability if threshold else 0.5)
            columns["positive"] = ["yes" if called else "no" for called in is_called]
            columns["positive probability"] = _rounded(summed)
        if with_probabilities:
            columns |= _probability_columns(probabilities, classes)
        return columns

    def evaluation_columns(self, predictions: Predictions, classes: Sequence[str]) -> Columns:
        probabilities = np.exp(predictions.log_probabilities).round(6)
        columns: Columns = {
            "label": [self.label_text(label, classes) for label in predictions.labels],
            "predicted": [self.label_text(label, classes) for label in predictions.predicted],
            "confidence": _rounded(self.confidence(probabilities, predictions.predicted)),
        }
        if len(classes) <= _MAX_PROBABILITY_COLUMNS:
            columns |= _probability_columns(probabilities, classes)
        return columns

    def mistakes(self, predictions: Predictions, classes: Sequence[str]) -> list[tuple[int, str]]:
        wrong = np.flatnonzero(predictions.hits < 1)  # one wrong label of several is a mistake
        log_confidence = self.mistake_log_confidence(predictions)
        mistakes = []
        for row in wrong[np.argsort(-log_confidence[wrong], kind="stable")].tolist():
            label = self.label_text(predictions.labels[row], classes)
            predicted = self.label_text(predictions.predicted[row], classes)
            confidence = 100 * np.exp(log_confidence[row])
            mistakes.append((row, f"Labelled {label}\nPredicted {predicted} ({confidence:.0f}%)"))
        return mistakes

    def report(
        self, results: EvaluationResults, overall_label: str = "All the clients"
    ) -> "ScoreReport":
        from fl_sim.reports.clinical_report import ClinicalReport

        return ClinicalReport(results, overall_label)

    def card_tables(
        self, scores: AnyScores, scored_on: str, at_threshold: bool, kind: ExampleKind
    ) -> list["Table"]:
        from fl_sim.reports.score_tables import class_table, headline_table

        assert isinstance(scores, Assessment)
        title = f"Scores on test {kind}s"
        if at_threshold:
            title += ", at the threshold below"
        return [
            headline_table(title, self.reported_metrics, {scored_on: scores}, self.score_notes),
            class_table("By class", scores, self.describe_decision(at_threshold)),
        ]

    def card_limitations(self) -> list[str]:
        return ["Its probabilities follow how common the classes were in training."]

    def describe_prediction(self, point: OperatingPoint | None, is_summed: bool) -> tuple[str, str]:
        outputs = (
            f"It returns a logit for each class, and their {self.activation} gives the "
            "probabilities."
        )
        if not point:
            return outputs, self.decision_step
        what = "those classes' probabilities sum to" if is_summed else "that class's probability is"
        return outputs, f"Call it {point.positive} if {what} at least {point.threshold!r}."


def _classes_held(data: ClientData, classes: Sequence[str]) -> list[str]:
    names = [name for images in data.values() for name in class_checks.classes_in(images, classes)]
    return list(dict.fromkeys(names))


def _value(estimate: Estimate | None) -> float | None:
    return estimate.value if estimate else None


def _percent(part: int, whole: int) -> float | None:
    return float(100 * part / whole) if whole else None


def _rounded(values: np.ndarray) -> list[object]:
    """Round to six decimals, but keep a small probability's digits, on which its rank depends."""
    return [round(one, 6) if one >= 0.001 else float(f"{one:.4g}") for one in values.tolist()]


def _probability_columns(probabilities: np.ndarray, classes: Sequence[str]) -> Columns:
    return {
        f"probability of {name}": _rounded(probabilities[:, label])
        for label, name in enumerate(classes)
    }
