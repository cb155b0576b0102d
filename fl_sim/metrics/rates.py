"""Each class's sensitivity, specificity and predictive values, with their intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fl_sim.metrics import noised
from fl_sim.metrics.confidence_intervals import Estimate, share_and_size, wilson
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.state import MetricState, Predictions, patient_sizes, pooled
from fl_sim.metrics.tables import OUTCOMES

Rates = dict[str, Estimate | None]

RATES = {
    "sensitivity": ("tp", "fn"),
    "specificity": ("tn", "fp"),
    "ppv": ("tp", "fp"),
    "npv": ("tn", "fn"),
}
"""The outcome that each rate counts, and the one that it is counted against."""


@dataclass(frozen=True, kw_only=True)
class Rate(Metric):
    """One of the RATES, of one class against the rest."""

    label: int
    pair: tuple[str, str]

    def _counts(self, state: MetricState) -> np.ndarray:
        return state.outcomes[self.label, [OUTCOMES.index(name) for name in self.pair]]

    def value(self, state: MetricState) -> float | None:
        hits, misses = self._counts(state)
        return float(100 * hits / (hits + misses)) if hits + misses else None

    def estimate(self, *sites: MetricState) -> Estimate | None:
        if noised.is_noised(*sites):
            return noised.rate(noised.total(sites), self.label, self.pair)
        state = pooled(sites)
        hit, miss = map(OUTCOMES.index, self.pair)
        moments = state.table("moments")[self.label]
        share = share_and_size(state.outcomes[self.label], moments, hit, miss)
        return wilson(*share) if share else None

    def influences(self, sites: Sequence[Predictions]) -> np.ndarray:
        whole = Predictions.joined(sites)
        is_negative = ~whole.classification.has_class(whole.labels, self.label)
        is_called_negative = ~whole.classification.has_class(whole.predicted, self.label)
        outcomes = 2 * is_negative + is_called_negative
        is_hit, is_miss = (outcomes == OUTCOMES.index(name) for name in self.pair)
        count = int((is_hit | is_miss).sum())
        deviations = is_hit - (is_hit | is_miss) * is_hit.sum() / count
        return np.asarray(100 * deviations / math.sqrt(max(1, count * (count - 1))))

    def informative_patients(self, sites: Sequence[MetricState]) -> float:
        sizes = patient_sizes(sites)
        return float(
            sum(self._counts(s).sum() / size for s, size in zip(sites, sizes, strict=True))
        )

    def revealed_counts(self, state: MetricState) -> list[int]:
        return list(state.outcomes[self.label])  # beside an accuracy, one rate gives all four


def rate(name: str, label: int) -> Rate:
    words = name if name.endswith("ity") else name.upper()
    return Rate(name, words, label=label, pair=RATES[name])


def rates_of(state: MetricState, label: int) -> Rates:
    return {name: rate(name, label).estimate(state) for name in RATES}


def rates_by_class(state: MetricState) -> list[Rates]:
    return [rates_of(state, label) for label in range(len(state.counts))]


def predictive_values(sensitivity: Estimate, specificity: Estimate, prevalence: float) -> Rates:
    """Compute the PPV and the NPV where a fraction `prevalence` of the patients is positive."""
    return {
        "ppv": _bayes(sensitivity, _complement(specificity), prevalence),
        "npv": _bayes(specificity, _complement(sensitivity), 1 - prevalence),
    }


def _complement(share: Estimate) -> Estimate:
    return Estimate(100 - share.value, 100 - share.high, 100 - share.low)


def _bayes(true_rate: Estimate, false_rate: Estimate, prior: float) -> Estimate | None:
    """Apply Bayes' rule, with an interval from those of the two rates (Zou and Donner, 2008)."""
    true, false = prior * true_rate.value, (1 - prior) * false_rate.value
    if not true + false:
        return None
    low = _lower_limit(true_rate, false_rate, prior)
    high = 1 - _lower_limit(false_rate, true_rate, 1 - prior)
    return Estimate(100 * true / (true + false), 100 * low, 100 * high)


def _lower_limit(true_rate: Estimate, false_rate: Estimate, prior: float) -> float:
    """Find the least posterior that the two rates' margins together allow."""
    from scipy.optimize import brentq  # `predict` reads these records, and needs no SciPy

    def excess(posterior: float) -> float:
        of_true, of_false = (1 - posterior) * prior, posterior * (1 - prior)
        margin = math.hypot(
            of_true * (true_rate.value - true_rate.low),
            of_false * (false_rate.high - false_rate.value),
        )
        return of_true * true_rate.value - of_false * false_rate.value - margin

    return float(brentq(excess, 0, 1)) if excess(0) > 0 else 0.0
