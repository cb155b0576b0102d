"""Each class's sensitivity, specificity and predictive values, with their intervals."""

from fl_sim.metrics import noised
from fl_sim.metrics.confidence_intervals import Estimate, share_and_size, wilson
from fl_sim.metrics.noised import NoisedState
from fl_sim.metrics.state import MetricState
from fl_sim.metrics.tables import OUTCOMES

Rates = dict[str, Estimate | None]

RATES = {
    "sensitivity": ("tp", "fn"),
    "specificity": ("tn", "fp"),
    "ppv": ("tp", "fp"),
    "npv": ("tn", "fn"),
}
"""The outcome that each rate counts, and the one that it is counted against."""


def rates_by_class(state: MetricState) -> list[Rates]:
    return [
        {name: _rate(state, label, pair) for name, pair in RATES.items()}
        for label in range(len(state.counts))
    ]


def _rate(state: MetricState, label: int, pair: tuple[str, str]) -> Estimate | None:
    if isinstance(state, NoisedState):
        return noised.rate(state, label, pair)
    hit, miss = map(OUTCOMES.index, pair)
    share = share_and_size(state.outcomes[label], state.table("moments")[label], hit, miss)
    return wilson(*share) if share else None
