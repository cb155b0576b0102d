"""The threshold at which a model has a wanted sensitivity on validation images."""

from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field

from fl_sim.metrics.rates import Rates, rates_of
from fl_sim.metrics.state import MetricState, Predictions, SummedState, Threshold
from fl_sim.protocol.record import Record

_MARGIN = 1e-4  # in log odds


class OperatingPoint(Record):
    """A decision threshold, with the sensitivity and the specificity that it gives."""

    positive: str
    """The positive class, or several in words."""
    threshold: Annotated[float, Field(ge=0, le=1)]
    """An image is predicted positive from this probability up."""
    wanted_sensitivity: float
    validation_positives: int
    validation: Rates
    test: Rates
    """The rates on the test images. They are empty if this model has no test results."""


def operating_point(
    name: str, label: int, wanted: float, val: MetricState, test: MetricState | None
) -> OperatingPoint:
    """Find the highest threshold whose validation sensitivity is at least `wanted` percent.

    The states are of two classes, and `val` must have images of the class `label`.
    """
    probabilities, _, positives = val.ranking(label)
    true_positives = positives[::-1].cumsum()[::-1]  # with each probability as the threshold
    needed = round(wanted / 100 * positives.sum(), 9)
    threshold = float(probabilities[np.flatnonzero(true_positives >= needed)[-1]])
    if isinstance(val, Predictions):  # or rounding on another machine could lose the last image
        from scipy.special import expit, logit  # `predict` needs no SciPy

        threshold = float(expit(logit(threshold) - _MARGIN))
    return OperatingPoint(
        positive=name,
        threshold=threshold,
        wanted_sensitivity=wanted,
        validation_positives=positives.sum(),
        validation=_rates_at(val, label, threshold),
        test=_rates_at(test, label, threshold) if test else {},
    )


def at_threshold(metric_state: MetricState, label: int, threshold: float) -> MetricState:
    """Return the state of two classes in which an image is positive from `threshold` up."""
    if isinstance(metric_state, Predictions):
        return replace(metric_state, threshold=Threshold((label,), threshold))
    assert isinstance(metric_state, SummedState)
    probabilities, negatives, positives = metric_state.ranking(label)
    above = probabilities >= threshold
    confusion = np.array(
        [
            [negatives[~above].sum(), negatives[above].sum()],
            [positives[~above].sum(), positives[above].sum()],
        ]
    )
    if label != 1:
        confusion = confusion[::-1, ::-1]
    # Sums do not tell how a patient's images agree at another threshold, so take it that all do.
    answers = [confusion.trace(), confusion.sum() - confusion.trace(), 0, 0]
    counts = np.vstack([metric_state.classification.outcomes(confusion), answers])
    moments = np.stack([np.diag(row) for row in counts]) * metric_state.patient_size
    tables = metric_state.tables | {"confusion": confusion, "moments": moments}
    return SummedState(metric_state.task, tables)


def _rates_at(metric_state: MetricState, label: int, threshold: float) -> Rates:
    rates = rates_of(at_threshold(metric_state, label, threshold), label)
    return {name: rates[name] for name in ("sensitivity", "specificity")}
