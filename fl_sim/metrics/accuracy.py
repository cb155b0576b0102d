"""The metrics that follow from a confusion matrix: accuracy, balanced accuracy and macro-F1."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from fl_sim.metrics import noised, tables
from fl_sim.metrics.confidence_intervals import Estimate, deviations, share_and_size, wilson
from fl_sim.metrics.metric import Metric, Shapes
from fl_sim.metrics.state import MetricState, Predictions, pooled
from fl_sim.protocol.sums import Counts

if TYPE_CHECKING:
    from fl_sim.tasks.classification import Classification
    from fl_sim.tasks.task import Task


@dataclass(frozen=True)
class Accuracy(Metric):
    """The share of the answers that are right. The other metrics of this file use its tables."""

    def table_shapes(self, task: "Task", outputs: int) -> Shapes:
        outcomes = len(tables.OUTCOMES)
        return {
            "confusion": cast("Classification", task).confusion_shape(outputs),
            "moments": (outputs + 1, outcomes, outcomes),
        }

    def tables(self, predictions: Predictions) -> Counts:
        task = predictions.classification
        confusion = task.confusion(predictions.predicted, predictions.labels, predictions.outputs)
        return {"confusion": confusion, "moments": tables.moments(predictions)}

    def value(self, state: MetricState) -> float | None:
        right, wrong = state.classification.right_and_wrong(state.outcomes)
        return float(100 * right / (right + wrong)) if right + wrong else None

    def estimate(self, *sites: MetricState) -> Estimate | None:
        if noised.is_noised(*sites):
            return noised.accuracy(noised.total(sites))
        state = pooled(sites)
        answers = state.classification.right_and_wrong(state.outcomes)
        share = share_and_size(answers, state.table("moments")[-1], 0, 1)
        return wilson(*share) if share else None

    def influences(self, sites: Sequence[Predictions]) -> np.ndarray:
        hits = np.concatenate([site.hits for site in sites])
        return np.asarray(100 * deviations(hits, np.array(len(hits)), hits.mean(), hits.mean()))

    def revealed_counts(self, state: MetricState) -> list[int]:
        return list(state.classification.right_and_wrong(state.outcomes))

    @property
    def by_client_key(self) -> str:
        return "accuracies"


@dataclass(frozen=True)
class BalancedAccuracy(Metric):
    """The mean of the recalls. As in scikit-learn, a class with no image is left out."""

    def value(self, state: MetricState) -> float | None:
        recalls = state.classification.recalls(state)
        if not len(recalls):
            return None
        labels, hit, miss = recalls.T
        hits, misses = state.outcomes[labels, hit], state.outcomes[labels, miss]
        return float(100 * np.mean(hits / (hits + misses)))

    def estimate(self, *sites: MetricState) -> Estimate | None:
        if noised.is_noised(*sites):
            return noised.balanced_accuracy(noised.total(sites))
        state = pooled(sites)
        moments = state.table("moments")
        recalls = [
            share_and_size(state.outcomes[label], moments[label], hit, miss)
            for label, hit, miss in state.classification.recalls(state)
        ]
        if not recalls:
            return None
        shares, sizes = np.array(recalls).T
        # Without half an image of each kind, a class that is all right would seem certain.
        softened = (shares * sizes + 0.5) / (sizes + 1)
        if_independent = np.sum(softened * (1 - softened) / sizes) / len(shares) ** 2
        variance = state.classification.mean_recall_variance(state, if_independent)
        return wilson(shares.mean(), softened.mean() * (1 - softened.mean()) / variance)

    def influences(self, sites: Sequence[Predictions]) -> np.ndarray:
        whole = Predictions.joined(sites)
        hits, groups = whole.classification.recall_groups(whole)
        group = np.unique(groups.ravel(), return_inverse=True)[1]
        sizes = np.bincount(group)
        recalls = np.bincount(group, hits.ravel()) / sizes
        by_decision = deviations(hits.ravel(), sizes[group], recalls[group], recalls.mean())
        return np.asarray(100 * by_decision.reshape(len(hits), -1).sum(axis=1) / len(sizes))

    def informative_patients(self, sites: Sequence[MetricState]) -> float:
        return sites[0].classification.minority_patients(sites, within_sites=False)


@dataclass(frozen=True)
class MacroF1(Metric):
    """The mean F1 score of the classes that some image has, or that were predicted."""

    def value(self, state: MetricState) -> float | None:
        tp, fn, fp, _ = state.outcomes[state.outcomes[:, :3].any(axis=1)].T
        return float(100 * np.mean(2 * tp / (2 * tp + fn + fp))) if len(tp) else None


ACCURACY = Accuracy("accuracy", "accuracy")
BALANCED_ACCURACY = BalancedAccuracy(
    "balanced_accuracy", "balanced accuracy", needs_every_class=True, reveals_counts=True
)
MACRO_F1 = MacroF1("macro_f1", "macro-F1", reveals_counts=True)
