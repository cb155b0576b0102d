"""Single-label classification: one class for each image, trained by cross-entropy."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fl_sim.aggregation.closed_form import ClosedFormHead
from fl_sim.data.checks import classes as class_checks
from fl_sim.data.selections import ClientData, Selection
from fl_sim.metrics.accuracy import BALANCED_ACCURACY
from fl_sim.metrics.assessment import Assessment
from fl_sim.metrics.auc import AUC, passes_van_elteren
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.kappa import KAPPA, are_grades
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.noised import is_noised
from fl_sim.metrics.positive import Positive
from fl_sim.metrics.rates import rate
from fl_sim.metrics.state import MetricState, Predictions, mean_by_patient, patient_counts, pooled
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import Plan
from fl_sim.settings.fields import Settings
from fl_sim.tasks.classification import Classification
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError, listing

if TYPE_CHECKING:
    from torch import Tensor

    from fl_sim.reports.page import Part


class SingleLabel(Classification):
    """The task whose target for each image is the index of its class."""

    name = "single-label"
    head_type = ClosedFormHead
    activation = "softmax"
    decision_step = "Take the likeliest class."
    recall_outcomes = (("tp", "fn"),)

    # Data

    def targets(self, images: Selection, classes: Sequence[str]) -> np.ndarray:
        return images.labels(classes)

    def client_diagnostics(
        self, clients: dict[str, ClientData], classes: tuple[str, ...], settings: Settings
    ) -> Iterator[Diagnostic]:
        with_one_class = [
            name
            for name, data in clients.items()
            if len(class_checks.classes_in(data["train"], classes)) == 1
        ]
        for diagnostic in class_checks.diagnose_one_class_clients(with_one_class):
            # A partition that draws its clients at random was asked for such skew.
            yield diagnostic if settings.has_named_clients else replace(diagnostic, severity="note")

    def site_diagnostics(self, held: Mapping[str, Sequence[str]], job: Job) -> Iterator[Diagnostic]:
        if held.keys() == set(job.clients):
            yield from class_checks.diagnose_site_classes(held)
        with_one_class = [site for site, classes in held.items() if len(classes) == 1]
        yield from class_checks.diagnose_one_class_clients(with_one_class)

    # Training

    def blank_targets(self, examples: int, outputs: int, image_size: int) -> np.ndarray:
        return np.zeros(examples, np.int64)

    def class_weights(self, targets: np.ndarray, n_classes: int) -> np.ndarray:
        counts = np.bincount(targets, minlength=n_classes)
        return np.asarray(len(targets) / np.count_nonzero(counts) / counts.clip(1), np.float32)

    def loss(self, logits: "Tensor", targets: "Tensor", weights: "Tensor | None") -> "Tensor":
        from torch.nn.functional import cross_entropy

        if weights is None:
            return cross_entropy(logits, targets)
        # PyTorch's own mean divides by the batch's weights, which undoes them in a small batch.
        return cross_entropy(logits, targets, weights, reduction="sum") / len(targets)

    def mean_loss(self, predictions: Predictions) -> float:
        rows = np.arange(predictions.images)
        return float(-predictions.log_probabilities[rows, predictions.labels].mean())

    # From logits to predictions

    def probabilities(self, logits: "Tensor") -> "Tensor":
        return logits.softmax(dim=1)

    def log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))

    def log_odds(self, logits: np.ndarray) -> np.ndarray:
        logs = self.log_probabilities(logits)
        is_likeliest = np.arange(logs.shape[1]) == logs.argmax(axis=1)[:, None]
        others = np.where(is_likeliest, -np.inf, logs)
        # One minus the greatest probability would round to 0, so the others are summed instead.
        rest = np.logaddexp.reduce(others, axis=1, keepdims=True)
        return np.asarray(logs - np.where(is_likeliest, rest, np.log1p(-np.exp(others))))

    def predict(self, logits: np.ndarray) -> np.ndarray:
        return np.asarray(logits.argmax(axis=1))

    def is_binary(self, n_classes: int) -> bool:
        return n_classes == 2

    def require_threshold(self) -> None:
        """Allow it, for any `positive` classes against the rest."""

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return self.predict(probabilities)

    def confidence(self, probabilities: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return np.asarray(probabilities[np.arange(len(predicted)), predicted])

    def label_text(self, label: np.ndarray, classes: Sequence[str]) -> str:
        return classes[int(label)]

    def mistake_log_confidence(self, predictions: Predictions) -> np.ndarray:
        return self.confidence(predictions.log_probabilities, predictions.predicted)

    # Breaking scores down

    def positive(self, names: Sequence[str], classes: Sequence[str], is_declared: bool) -> Positive:
        labels = self.positive_labels(names, classes, is_declared)
        if len(labels) == len(classes):
            raise InputError("`positive` names every class, which leaves none to be negative.")
        merged_task = None if self.is_binary(len(classes)) else self
        return Positive(labels, tuple(classes[label] for label in labels), merged_task)

    def subgroup_metrics(self, classes: Sequence[str]) -> tuple[Metric, ...]:
        if not self.is_binary(len(classes)):
            return super().subgroup_metrics(classes)
        # Accuracy would differ between subgroups in which the disease is more or less common.
        names = [f"sensitivity for '{name}'" for name in classes]
        sensitivities = [
            replace(rate("sensitivity", label), name=name, words=name)
            for label, name in enumerate(names)
        ]
        return *sensitivities, AUC

    def grade_metrics(self, classes: Sequence[str], is_declared: bool) -> tuple[Metric, ...]:
        return (KAPPA,) if are_grades(classes, is_declared) else ()

    def by_patient(self, predictions: Predictions) -> Predictions | None:
        """Average each patient's probabilities, unless their images have different labels."""
        _, firsts, owners = np.unique(predictions.patients, return_index=True, return_inverse=True)
        is_mixed = np.bincount(owners, predictions.labels != predictions.labels[firsts][owners]) > 0
        if is_mixed.all():
            return None
        means = mean_by_patient(predictions.patients, np.exp(predictions.log_probabilities))
        patients = replace(predictions.subset(firsts), logits=np.log(means.clip(1e-300)))
        return patients.subset(~is_mixed)

    # Counting

    def has_class(self, labels: np.ndarray, label: int) -> np.ndarray:
        return np.asarray(labels == label)

    def choices_per_decision(self, n_classes: int) -> int:
        return n_classes

    def confusion_shape(self, n_classes: int) -> tuple[int, ...]:
        return n_classes, n_classes

    def confusion(
        self,
        predicted: np.ndarray,
        labels: np.ndarray,
        n_classes: int,
        weights: np.ndarray | None = None,
    ) -> np.ndarray:
        cells = labels * n_classes + predicted
        return np.bincount(cells, weights, minlength=n_classes**2).reshape(n_classes, n_classes)

    def outcomes(self, confusion: np.ndarray) -> np.ndarray:
        return _outcomes(confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0))

    def count_outcomes(
        self, predicted: np.ndarray, labels: np.ndarray, n_classes: int
    ) -> np.ndarray:
        return _outcomes(
            np.bincount(labels[predicted == labels], minlength=n_classes),
            np.bincount(labels, minlength=n_classes),
            np.bincount(predicted, minlength=n_classes),
        )

    def right_and_wrong(self, outcomes: np.ndarray) -> np.ndarray:
        tp, fn, _, _ = outcomes.sum(axis=0)
        return np.array([tp, fn])

    def calibration_pairs(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        """Take the second class's probability if there are two, and else the prediction's."""
        chosen = predictions.log_probabilities.argmax(axis=1)
        if self.is_binary(predictions.outputs):
            chosen = np.ones_like(chosen)
        confidence = np.exp(predictions.log_probabilities[np.arange(predictions.images), chosen])
        return confidence, chosen == predictions.labels

    def predicted_as(self, row: np.ndarray, classes: Sequence[str]) -> dict[str, int]:
        return {classes[label]: row[label] for label in np.flatnonzero(row).tolist()}

    # Confidence intervals

    def recalls(self, state: MetricState) -> np.ndarray:
        return np.array([(label, 0, 1) for label in np.flatnonzero(state.counts)], np.int64)

    def recall_groups(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        return predictions.predicted == predictions.labels, predictions.labels

    def recall_variance_inflation(self, recalls: int) -> float:
        return 1  # each image counts in one recall

    def mean_recall_variance(self, state: MetricState, if_independent: float) -> float:
        return if_independent

    def auc_variance_inflation(self, n_classes: int) -> float:
        # The areas come from the same images. Of two classes, they are one and the same.
        return n_classes / max(1, n_classes - 1)

    def is_above_chance(self, auc: Estimate, states: Sequence[MetricState]) -> bool:
        return passes_van_elteren(auc, states)

    def minority_patients(self, states: Sequence[MetricState], within_sites: bool) -> float:
        patients, _ = patient_counts(states)
        commonest = patients.max(axis=1).sum() if within_sites else patients.sum(axis=0).max()
        return float(patients.sum() - commonest)

    # Sensitivities for differential privacy

    def confusion_l2_sensitivity(self, n_classes: int) -> float:
        return 1

    def histogram_l2_divisors(self, n_classes: int) -> tuple[float, float]:
        if self.is_binary(n_classes):  # only the second class is ranked
            return 1, 1
        # An image is positive for one class, and negative for all the others.
        return math.sqrt(2 * (n_classes - 1)), math.sqrt(2)

    def ridge_targets(self, labels: np.ndarray, n_classes: int) -> np.ndarray:
        return np.asarray(np.eye(n_classes)[labels])

    # Reports and model cards

    def confusion_section(self, state: MetricState, classes: Sequence[str]) -> "Part":
        from fl_sim.reports.clinical_report import confusion_matrix

        return confusion_matrix(state, classes)

    def describe_decision(self, at_threshold: bool) -> str:
        rule = "with the likeliest class as the prediction"
        if at_threshold:
            rule = "at the model's threshold"
        return f"Each class against the rest, {rule}."

    def calibration_axis_label(self, classes: Sequence[str]) -> str:
        return f"probability of {classes[1]}" if self.is_binary(len(classes)) else "confidence"

    def describe_hits(self, hits: int, total: int) -> str:
        return f"it is right on {hits:,} of {total:,}"

    def card_scores(self, state: MetricState, classes: Sequence[str]) -> Assessment:
        scores = self.assess(state, classes)
        if not _only_class(state, classes):
            return scores
        # These would be 100 for a model that always gives that answer.
        per_class = {
            name: rates.model_copy(update={"ppv": None, "npv": None})
            for name, rates in scores.per_class.items()
        }
        blank = {"accuracy": None, "calibration_error": None, "per_class": per_class}
        return scores.model_copy(update=blank)

    def card_warnings(self, state: MetricState, classes: Sequence[str]) -> list[str]:
        name = _only_class(state, classes)
        if not name:
            return []
        return [
            f"all the test images are of the class '{name}', so they cannot show whether this "
            "model tells classes apart. A model that was trained on that class alone gives that "
            "answer for every image, unlike one that all the clients share."
        ]

    def useless_result_warnings(
        self, overall: MetricState, clients: Mapping[str, MetricState], plan: Plan
    ) -> list[str]:
        if not clients:
            return []
        exact = pooled(list(clients.values()))  # `overall` may include noised counts
        classes = np.array(plan.job.classes)
        predicted = _predicted_classes(exact)
        if len(predicted) == 1:
            return [f"the model predicts '{classes[predicted[0]]}' for every test image."]
        warnings = []
        stuck = [
            name
            for name, state in clients.items()
            if len(_predicted_classes(state)) == 1 < np.count_nonzero(state.counts)
        ]
        if stuck:
            warnings.append(
                f"on {len(stuck)} of {len(plan.split_sizes)} clients ({listing(stuck)}), the model "
                "predicts one class for every test image."
            )
        never = classes[exact.never_predicted()].tolist()
        if never:
            warnings.append(
                f"the model never predicts {listing(never)}, which the test images have."
            )
        if _is_balanced_by_choice(overall, clients, plan):
            return warnings
        return warnings + _compare_with_guessing(exact, clients, plan)


def _outcomes(hits: np.ndarray, actual: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    true_negatives = actual.sum() - actual - predicted + hits
    return np.column_stack([hits, actual - hits, predicted - hits, true_negatives])


def _only_class(state: MetricState, classes: Sequence[str]) -> str:
    """Name the class that all the images have, if there is one and the counts are exact."""
    if is_noised(state):
        return ""
    present = np.flatnonzero(state.counts)
    return classes[present[0]] if len(present) == 1 else ""


def _predicted_classes(state: MetricState) -> np.ndarray:
    return np.flatnonzero(state.table("confusion").sum(axis=0))


def _compare_with_guessing(
    overall: MetricState, clients: Mapping[str, MetricState], plan: Plan
) -> list[str]:
    hits = overall.table("confusion").trace()
    baseline = overall.counts.max()
    guess = f"'{plan.job.classes[overall.counts.argmax()]}'"
    if hits > baseline and plan.has_personal_models:  # such a model could learn that much
        baseline = sum(state.counts.max() for state in clients.values())
        guess = "each client's commonest class"
    if hits > baseline:
        return []
    return [
        f"the overall accuracy of {100 * hits / overall.images:.1f}% is no better than the "
        f"{100 * baseline / overall.images:.1f}% of always guessing {guess}."
    ]


def _is_balanced_by_choice(
    overall: MetricState, clients: Mapping[str, MetricState], plan: Plan
) -> bool:
    """Tell whether the run gave up accuracy for balanced accuracy, and clearly beats guessing."""
    if plan.settings.class_weights != "balanced" or is_noised(overall):
        return False
    score = BALANCED_ACCURACY.estimate(overall)
    guessed = np.zeros(len(overall.counts))
    for state in clients.values() if plan.has_personal_models else [overall]:
        guessed[state.counts.argmax()] += state.counts.max()
    is_present = overall.counts > 0
    return bool(
        score and score.low > 100 * np.mean(guessed[is_present] / overall.counts[is_present])
    )
