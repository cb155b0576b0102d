"""The question that the setting `positive` asks: does an image have one of these classes?"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fl_sim.metrics.auc import AUC
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.noised import informative
from fl_sim.metrics.rates import Rates, predictive_values, rate, rates_of
from fl_sim.metrics.state import MetricState, Predictions, Threshold

if TYPE_CHECKING:
    from fl_sim.tasks.task import Task


@dataclass(frozen=True)
class Positive:
    """The classes that count as disease, against all the others."""

    labels: tuple[int, ...]
    names: tuple[str, ...]
    merged_task: "Task | None" = None
    """The task of two classes that a model's are merged into, unless one output is the answer."""

    @property
    def label(self) -> int:
        """The positive class in the state that `state_of` returns."""
        return 1 if self.merged_task else self.labels[0]

    @property
    def words(self) -> str:
        *first, last = self.names
        return f"{', '.join(first)} or {last}" if first else last

    @cached_property
    def metrics(self) -> tuple[Metric, ...]:
        """The scores that do not depend on how common the disease is."""
        label = self.label
        return rate("sensitivity", label), rate("specificity", label), AUC.of_class(label)

    def state_of(self, state: MetricState) -> MetricState | None:
        """Return the state that answers the question. Sums of several classes cannot give it."""
        if not self.merged_task:
            return state
        return self.merged(state) if isinstance(state, Predictions) else None

    def merged(self, predictions: Predictions) -> Predictions:
        """Sum the probabilities of the positive classes, and those of the others."""
        if not self.merged_task:
            return predictions
        logs = predictions.log_probabilities
        is_positive = np.isin(np.arange(predictions.outputs), self.labels)
        sums = [np.logaddexp.reduce(logs[:, side], axis=1) for side in (~is_positive, is_positive)]
        threshold = None
        if predictions.threshold and predictions.threshold.labels == self.labels:
            threshold = Threshold((1,), predictions.threshold.probability)
        return replace(
            predictions,
            task=self.merged_task,
            logits=np.column_stack(sums),
            labels=is_positive[predictions.labels].astype(np.int64),
            threshold=threshold,
        )

    def by_patient(self, predictions: Predictions) -> Predictions:
        """Score each patient by their likeliest image. They are positive if any image is."""
        state = self.merged(predictions)
        is_positive = state.classification.has_class(state.labels, self.label)
        likeliest = _highest_by_patient(state.patients, state.log_odds[:, self.label])
        labelled = _highest_by_patient(state.patients, is_positive)
        return replace(state.subset(likeliest), labels=state.labels[labelled])

    def scores(self, state: MetricState) -> Rates:
        """Estimate the four rates and the AUC, from the state that `state_of` returned."""
        auc = informative(AUC.of_class(self.label).estimate(state))
        return rates_of(state, self.label) | {"auc": auc}

    def at_prevalence(self, state: MetricState, prevalence: float) -> Rates:
        rates = rates_of(state, self.label)
        sensitivity, specificity = rates["sensitivity"], rates["specificity"]
        if not (sensitivity and specificity):
            return {"ppv": None, "npv": None}
        return predictive_values(sensitivity, specificity, prevalence)


def _highest_by_patient(patients: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Find the row of each patient's highest value, in the order of the patients' numbers."""
    order = np.lexsort((values, patients))
    is_last = np.append(np.diff(patients[order]) != 0, True)
    return np.asarray(order[is_last])
