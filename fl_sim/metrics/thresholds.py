"""For two classes: the threshold that gives a wanted sensitivity on validation images."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import Field

from fl_sim.metrics.rates import Rates, rates_by_class
from fl_sim.metrics.state import MetricState, Predictions, SummedState
from fl_sim.protocol.record import Record

_MARGIN = 1e-4  # in log odds


class OperatingPoint(Record):
    positive: str
    threshold: Annotated[float, Field(ge=0, le=1)]
    """An image is called positive from this probability up."""
    wanted_sensitivity: float
    validation_positives: int
    validation: Rates
    test: Rates
    """Empty if this model has no test results."""


def operating_point(
    classes: tuple[str, ...], label: int, wanted: float, val: MetricState, test: MetricState | None
) -> OperatingPoint:
    """`wanted` is in percent, and `val` has images of the class."""
    probabilities, _, own = val.ranking(label)
    reached = own[::-1].cumsum()[::-1] >= round(wanted / 100 * own.sum(), 9)
    threshold = float(probabilities[np.flatnonzero(reached)[-1]])
    if isinstance(val, Predictions):  # or rounding on another machine could lose the last image
        from scipy.special import expit, logit  # `predict` needs no SciPy

        threshold = float(expit(logit(threshold) - _MARGIN))
    return OperatingPoint(
        positive=classes[label],
        threshold=threshold,
        wanted_sensitivity=wanted,
        validation_positives=own.sum(),
        validation=_rates_at(val, label, threshold),
        test=_rates_at(test, label, threshold) if test else {},
    )


def at_threshold(metric_state: MetricState, label: int, threshold: float) -> MetricState:
    """Return the results of calling an image positive from that probability up."""
    if isinstance(metric_state, Predictions):
        return _Thresholded(
            metric_state.task,
            metric_state.logits,
            metric_state.labels,
            metric_state.indices,
            metric_state.patients,
            label,
            threshold,
        )
    assert isinstance(metric_state, SummedState)
    probabilities, others, own = metric_state.ranking(label)
    above = probabilities >= threshold
    confusion = np.array([[side[~above].sum(), side[above].sum()] for side in (others, own)])
    confusion = confusion if label == 1 else confusion[::-1, ::-1]
    # Sums do not tell how a patient's images agree at another threshold, so take it that all do.
    answers = [confusion.trace(), confusion.sum() - confusion.trace(), 0, 0]
    counts = np.vstack([metric_state.classification.outcomes(confusion), answers])
    moments = np.stack([np.diag(row) for row in counts]) * metric_state.patient_size
    tables = metric_state.tables | {"confusion": confusion, "moments": moments}
    return SummedState(metric_state.task, tables)


@dataclass(frozen=True)
class _Thresholded(Predictions):
    label: int
    threshold: float

    @cached_property
    def predicted(self) -> np.ndarray:
        is_positive = np.exp(self.log_probabilities[:, self.label]) >= self.threshold
        return np.where(is_positive, self.label, 1 - self.label)


def _rates_at(metric_state: MetricState, label: int, threshold: float) -> Rates:
    rates = rates_by_class(at_threshold(metric_state, label, threshold))[label]
    return {name: rates[name] for name in ("sensitivity", "specificity")}
