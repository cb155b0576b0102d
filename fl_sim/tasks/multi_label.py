"""Multi-label classification: a yes or no for each label, trained by binary cross-entropy."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fl_sim.aggregation.multi_label_head import MultiLabelHead
from fl_sim.data.selections import Selection
from fl_sim.data.sources.label_arrays import label_matrix_listing
from fl_sim.data.sources.labels import read_label_sets
from fl_sim.data.sources.listing import Entries, Labels, Listing
from fl_sim.io.tables import Table
from fl_sim.metrics.accuracy import BALANCED_ACCURACY
from fl_sim.metrics.assessment import Assessment
from fl_sim.metrics.auc import AUC
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.noised import is_noised
from fl_sim.metrics.positive import Positive
from fl_sim.metrics.state import (
    MetricState,
    Predictions,
    mean_by_patient,
    patient_counts,
    sum_by_patient,
)
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import Plan
from fl_sim.settings.fields import Settings
from fl_sim.tasks.classification import Classification
from fl_sim.utils import limits
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError, listing

if TYPE_CHECKING:
    from torch import Tensor

    from fl_sim.reports.page import Part
    from fl_sim.training.method import Method

NO_FINDING = "No Finding"
_USELESS_AUC = 55


class MultiLabel(Classification):
    """The task whose targets are a matrix of 0/1 labels, with a row for each image."""

    name = "multi-label"
    labels_may_be_empty = True
    head_type = MultiLabelHead
    activation = "sigmoid"
    decision_step = "Predict each label whose probability is a half or more."
    score_notes = (
        "Each score is a mean over the labels, of a yes or no for each. Where labels are rare, "
        "predicting none gives a high accuracy, so go by the AUC.",
    )
    recall_outcomes = (("tp", "fn"), ("tn", "fp"))

    # Settings

    def default_settings(self) -> dict[str, Any]:
        return {"select_by": "auc"}  # with rare labels, accuracy rewards predicting none

    def check_settings(self, settings: Settings) -> None:
        super().check_settings(settings)
        is_ridge = settings.method == "closed-form" and settings.method_args.get("rule") == "ridge"
        if is_ridge and not settings.epsilon:
            raise InputError("rule=ridge is for one class to an image, not for task multi-label.")

    def check_method(self, method: "Method", settings: Settings) -> None:
        # PyTorch's cross-entropy would take 0/1 labels for soft labels, and raise no error.
        hooks = (method.train, method.personalize, method.plan_phases)
        has_own_training = any(not hook.__module__.startswith("fl_sim.") for hook in hooks)
        if has_own_training and not method.multi_label:
            raise InputError(
                f"the method {settings.method} trains in its own way, and does not say that it "
                "takes task multi-label. If its losses are the trainer's, give it "
                "`multi_label = True`."
            )

    # Data

    def list_folders(self, root: Path, settings: Settings) -> Entries:
        raise InputError(
            f"task = multi-label needs a table of labels as `data`, and {root} holds folders."
        )

    def read_table(self, table: Table) -> tuple[Labels, list[Diagnostic]]:
        return read_label_sets(table)

    def label_diagnostics(self, labels: Labels) -> list[Diagnostic]:
        if any(len(set(own)) > 1 for own in labels):
            return []
        text = "no image has two labels. In one column, join them with |, ; or a comma."
        return [Diagnostic.warning("no-joined-labels", text)]

    def read_array(
        self, path: Path, values: np.ndarray, splits: np.ndarray, names: list[str] | None
    ) -> Listing:
        return label_matrix_listing(path, values, splits, names)

    def listing(
        self, classes: list[str], labels: Sequence[Sequence[int]], splits: np.ndarray
    ) -> Listing:
        if not classes or len(labels) * len(classes) > limits.LABEL_MATRIX_CELLS:
            raise InputError(
                f"the data names {len(classes):,} labels in {len(labels):,} images. There must be "
                f"one or more, and at most {limits.LABEL_MATRIX_CELLS:,} pairs of a label and an "
                "image."
            )
        matrix = np.zeros((len(labels), len(classes)), bool)
        for row, own in enumerate(labels):
            matrix[row, list(own)] = True
        return Listing.from_label_matrix(classes, matrix, splits)

    def targets(self, images: Selection, classes: Sequence[str]) -> np.ndarray:
        return images.label_matrix(classes).astype(np.float32)

    def site_diagnostics(self, held: Mapping[str, Sequence[str]], job: Job) -> Iterator[Diagnostic]:
        lacking = [site for site, classes in held.items() if len(classes) < len(job.classes)]
        if lacking:
            text = (
                f"the data of {listing(lacking)} never names some of the labels, which so count "
                "as absent there. If nobody looked for them, leave those labels out everywhere."
            )
            yield Diagnostic.warning("absent-labels", text)

    # Training

    def class_weights(self, targets: np.ndarray, n_classes: int) -> np.ndarray:
        """Return two rows of weights: for the images without each label, and for those with it."""
        counts = np.stack([(1 - targets).sum(axis=0), targets.sum(axis=0)])
        weights = len(targets) / np.count_nonzero(counts, axis=0) / counts.clip(1)
        return np.asarray(weights, np.float32)

    def loss(self, logits: "Tensor", targets: "Tensor", weights: "Tensor | None") -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        by_decision = None if weights is None else weights[0].lerp(weights[1], targets)
        return binary_cross_entropy_with_logits(logits, targets, by_decision)

    def mean_loss(self, predictions: Predictions) -> float:
        signs = 1 - 2 * predictions.labels.astype(np.float64)
        return float(np.logaddexp(0, predictions.logits * signs).mean())

    # From logits to predictions

    def probabilities(self, logits: "Tensor") -> "Tensor":
        return logits.sigmoid()

    def log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.asarray(-np.logaddexp(0, -logits.astype(np.float64)))

    def log_odds(self, logits: np.ndarray) -> np.ndarray:
        return logits.astype(np.float64)

    def predict(self, logits: np.ndarray) -> np.ndarray:
        return np.asarray(logits >= 0)

    def require_threshold(self) -> None:
        raise InputError(
            "a threshold is for two classes, and this model is multi-label. For thresholds of "
            "your own, `fl-sim predict --probabilities` gives each label's probability."
        )

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(probabilities >= 0.5)

    def confidence(self, probabilities: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Take the least confident of each image's decisions."""
        return np.asarray(np.where(predicted, probabilities, 1 - probabilities).min(axis=1))

    def label_text(self, label: np.ndarray, classes: Sequence[str]) -> str:
        return "|".join(classes[at] for at in np.flatnonzero(label).tolist()) or NO_FINDING

    def mistake_log_confidence(self, predictions: Predictions) -> np.ndarray:
        margins = np.abs(predictions.logits) * (predictions.predicted != predictions.labels)
        return np.asarray(-np.logaddexp(0, -margins.max(axis=1)))

    # Breaking scores down

    def positive(self, names: Sequence[str], classes: Sequence[str], is_declared: bool) -> Positive:
        labels = self.positive_labels(names, classes, is_declared)
        if len(labels) > 1:
            raise InputError(
                "under task multi-label, `positive` takes one label, since the probabilities of "
                "several do not add up."
            )
        return Positive(labels, (classes[labels[0]],))

    def by_patient(self, predictions: Predictions) -> Predictions:
        """Average each patient's probabilities. They have every label of any of their images."""
        patients = predictions.patients
        means = mean_by_patient(patients, np.exp(predictions.log_probabilities))
        means = means.clip(1e-15, 1 - 1e-15)
        labels = (mean_by_patient(patients, predictions.labels) > 0).astype(np.float32)
        firsts = np.unique(patients, return_index=True)[1]
        return replace(
            predictions.subset(firsts), logits=np.log(means / (1 - means)), labels=labels
        )

    def most_labels(self, n_classes: int) -> int:
        return n_classes

    # Counting

    def has_class(self, labels: np.ndarray, label: int) -> np.ndarray:
        return np.asarray(labels[:, label] > 0)

    def choices_per_decision(self, n_classes: int) -> int:
        return 2

    def confusion_shape(self, n_classes: int) -> tuple[int, ...]:
        return n_classes, 2, 2

    def confusion(
        self,
        predicted: np.ndarray,
        labels: np.ndarray,
        n_classes: int,
        weights: np.ndarray | None = None,
    ) -> np.ndarray:
        cells = 4 * np.arange(n_classes) + 2 * (labels > 0) + predicted
        by_cell = None if weights is None else np.repeat(weights, n_classes)
        return np.bincount(cells.ravel(), by_cell, minlength=4 * n_classes).reshape(n_classes, 2, 2)

    def outcomes(self, confusion: np.ndarray) -> np.ndarray:
        return confusion.reshape(-1, 4)[:, ::-1]

    def count_outcomes(
        self, predicted: np.ndarray, labels: np.ndarray, n_classes: int
    ) -> np.ndarray:
        return self.outcomes(self.confusion(predicted, labels, n_classes))

    def right_and_wrong(self, outcomes: np.ndarray) -> np.ndarray:
        tp, fn, fp, tn = outcomes.sum(axis=0)
        return np.array([tp + tn, fn + fp])

    def calibration_pairs(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        return np.exp(predictions.log_probabilities).ravel(), predictions.labels.ravel()

    # Confidence intervals. Labels can be correlated, and sums do not tell how far.

    def recalls(self, state: MetricState) -> np.ndarray:
        """List each label's specificity and sensitivity, unless all images or none have it."""
        rows = [(label, *pair) for label in state.classes_with_auc() for pair in ((3, 2), (0, 1))]
        return np.array(rows, np.int64)

    def recall_groups(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        classes_with_auc = predictions.classes_with_auc()
        labels = predictions.labels[:, classes_with_auc]
        hits = predictions.predicted[:, classes_with_auc] == labels
        return hits, labels + 2 * np.arange(len(classes_with_auc))

    def recall_variance_inflation(self, recalls: int) -> float:
        return recalls / 2

    def mean_recall_variance(self, state: MetricState, if_independent: float) -> float:
        if not isinstance(state, Predictions):
            return if_independent * len(state.classes_with_auc())
        by_patient = sum_by_patient(state.patients, BALANCED_ACCURACY.influences([state]) / 100)
        return max(if_independent, float(by_patient @ by_patient))

    def auc_variance_inflation(self, n_classes: int) -> float:
        return n_classes

    def is_above_chance(self, auc: Estimate, states: Sequence[MetricState]) -> bool:
        return auc.low > 50

    def minority_patients(self, states: Sequence[MetricState], within_sites: bool) -> float:
        """Count the patients with each label's rarer value, though no patient more than once."""
        positives, patients = patient_counts(states)
        rarer = np.minimum(positives, patients - positives).sum()
        return float(min(rarer, patients.sum()))

    # Sensitivities for differential privacy. An image adds 1 to one cell for each label.

    def confusion_l2_sensitivity(self, n_classes: int) -> float:
        return math.sqrt(n_classes)

    def histogram_l2_divisors(self, n_classes: int) -> tuple[float, float]:
        return math.sqrt(n_classes), math.sqrt(n_classes)

    def ridge_targets(self, labels: np.ndarray, n_classes: int) -> np.ndarray:
        # With targets on either side of zero, the sign of a logit is the prediction.
        return np.asarray((2.0 * labels - 1) / math.sqrt(n_classes))

    # Reports and model cards

    def assess(self, state: MetricState, classes: Sequence[str]) -> Assessment:
        return super().assess(state, classes).model_copy(update={"multi_label": True})

    def confusion_section(self, state: MetricState, classes: Sequence[str]) -> "Part":
        from fl_sim.reports.clinical_report import outcome_table

        return outcome_table(state, classes)

    def describe_decision(self, at_threshold: bool) -> str:
        return "A label is predicted from a probability of a half up."

    def calibration_axis_label(self, classes: Sequence[str]) -> str:
        return "probability of a label"

    def describe_hits(self, hits: int, total: int) -> str:
        return f"it finds {hits:,} of {total:,} labels"

    def useless_result_warnings(
        self, overall: MetricState, clients: Mapping[str, MetricState], plan: Plan
    ) -> list[str]:
        if is_noised(overall):
            return []
        classes = np.array(plan.job.classes)
        warnings = []
        never = classes[overall.never_predicted()].tolist()
        if never:
            text = f"the model never predicts {listing(never)}, which the test images have."
            if plan.settings.class_weights == "none":
                text += " Try `class-weights` balanced."
            warnings.append(text)
        _, fn, fp, tn = overall.outcomes.T
        always = classes[(fp > 0) & (tn + fn == 0)].tolist()
        if always:
            warnings.append(f"the model predicts {listing(always)} for every test image.")
        auc = AUC.value(overall)
        if auc is not None and auc < _USELESS_AUC:
            warnings.append(f"the overall AUC is under {_USELESS_AUC}, and guessing gives 50.")
        return warnings
