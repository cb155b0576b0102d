"""Cohen's kappa with quadratic weights, for classes that are grades."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.noised import is_noised
from fl_sim.metrics.state import MetricState, Predictions, count_patients, pooled, sum_by_patient
from fl_sim.utils.names import natural_order

_MAX_GRADES = 10


@dataclass(frozen=True)
class WeightedKappa(Metric):
    """Agreement beyond chance, in which a mistake costs the square of its number of grades."""

    def value(self, state: MetricState) -> float | None:
        result = _kappa_and_effects(state.table("confusion"))
        return 100 * result[0] if result else None

    def estimate(self, *sites: MetricState) -> Estimate | None:
        """Return the delta method's interval over patients, on Fisher's scale."""
        if is_noised(*sites):
            return None
        from scipy.special import stdtrit

        state = pooled(sites)
        confusion = state.table("confusion")
        result, patients = _kappa_and_effects(confusion), count_patients([state])
        if not result or patients < 2:
            return None
        kappa, effects = result
        if isinstance(state, Predictions):
            by_patient = sum_by_patient(state.patients, effects[state.labels, state.predicted])
            variance = by_patient @ by_patient
        else:  # sums do not tell how far a patient's images agree, so assume that they always do
            variance = state.patient_size * np.sum(confusion * effects**2)
        if variance < 1e-15:  # with no mistake, allow the share of them that could have been missed
            return Estimate(100 * kappa, 100 * max(-1, kappa - 3 / patients), 100 * kappa)
        deviation = np.sqrt(variance * patients / (patients - 1)) / (1 - kappa**2)
        margin = stdtrit(patients - 1, 0.975) * deviation
        low, high = np.tanh(np.arctanh(kappa) + np.array([-margin, margin])).tolist()
        return Estimate(100 * kappa, 100 * low, 100 * high)

    def influences(self, sites: Sequence[Predictions]) -> np.ndarray | None:
        whole = Predictions.joined(sites)
        result = _kappa_and_effects(whole.table("confusion"))
        return 100 * result[1][whole.labels, whole.predicted] if result else None


KAPPA = WeightedKappa("kappa", "weighted kappa")


def are_grades(classes: Sequence[str], are_declared: bool) -> bool:
    """Say whether classes have an order: a user has listed them, or they differ by a number."""
    if not 2 < len(classes) <= _MAX_GRADES:
        return False
    stems = {re.sub(r"[0-9]+", "#", name.casefold()) for name in classes}
    starts_with_numbers = all(name[:1].isdecimal() for name in classes)
    are_numbered = len(stems) == 1 or starts_with_numbers
    return are_declared or (are_numbered and list(classes) == natural_order(classes))


def _kappa_and_effects(confusion: np.ndarray) -> tuple[float, np.ndarray] | None:
    """Return kappa, and how far one image in each cell moves it."""
    images = confusion.sum()
    shares = confusion / max(1, images)
    grades = np.arange(len(confusion))
    costs = (grades[:, None] - grades) ** 2.0
    by_true = costs @ shares.sum(axis=0)
    by_predicted = shares.sum(axis=1) @ costs
    observed = np.sum(costs * shares)
    by_chance = shares.sum(axis=1) @ by_true
    if not by_chance:
        return None
    of_chance = by_true[:, None] + by_predicted - 2 * by_chance
    effects = (observed * of_chance - (costs - observed) * by_chance) / by_chance**2 / images
    return float(1 - observed / by_chance), effects
