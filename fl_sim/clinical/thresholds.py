"""For two classes: the threshold that gives a wanted sensitivity on validation images."""

from typing import Annotated

import numpy as np
from pydantic import Field

from fl_sim.clinical.evidence import Evidence, Predictions
from fl_sim.clinical.intervals import Estimate, wilson
from fl_sim.clinical.scores import rates
from fl_sim.objectives import tallies
from fl_sim.protocol.record import Record

_MARGIN = 1e-4  # in log odds

Rates = dict[str, Estimate | None]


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
    classes: tuple[str, ...], label: int, wanted: float, val: Evidence, test: Evidence | None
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


def _rates_at(evidence: Evidence, label: int, threshold: float) -> Rates:
    if isinstance(evidence, Predictions):
        called = np.where(np.exp(evidence.logs[:, label]) >= threshold, label, 1 - label)
        counts = tallies.outcomes(tallies.confusion(called, evidence.labels, 2))[label]
        exact = rates(counts, tallies.moments(called, evidence.labels, evidence.patients, 2)[label])
        return {name: exact[name] for name in ("sensitivity", "specificity")}
    probabilities, others, own = evidence.ranking(label)
    above = probabilities >= threshold
    return {
        name: wilson(side[right].sum() / side.sum(), side.sum() / evidence.patient_size)
        if side.any()
        else None
        for name, side, right in (("sensitivity", own, above), ("specificity", others, ~above))
    }
