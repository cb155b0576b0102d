"""How well stated probabilities match observed ones: the reliability curve and its mean gap."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fl_sim.metrics.metric import Metric, Shapes
from fl_sim.metrics.state import MetricState, Predictions
from fl_sim.protocol.sums import Counts

if TYPE_CHECKING:
    from fl_sim.tasks.task import Task

_BINS = 10
_CONFIDENCE_UNITS = 10**9


@dataclass(frozen=True)
class CalibrationError(Metric):
    """The expected calibration error, over ten bins of confidence."""

    def table_shapes(self, task: "Task", outputs: int) -> Shapes:
        return {"reliability": (3, _BINS)}

    def tables(self, predictions: Predictions) -> Counts:
        """Count each bin's probabilities and those that came true, and sum the probabilities."""
        confidence, is_true = predictions.classification.calibration_pairs(predictions)
        bin_numbers = np.searchsorted(np.linspace(0, 1, _BINS + 1)[1:-1], confidence)
        columns = [np.ones(len(is_true)), is_true, np.rint(confidence * _CONFIDENCE_UNITS)]
        table = np.zeros((_BINS, 3), np.int64)
        np.add.at(table, bin_numbers, np.column_stack(columns).astype(np.int64))
        return {"reliability": table.T}

    def value(self, state: MetricState) -> float:
        confidence, observed, counts = reliability_curve(state)
        return float(100 * counts @ np.abs(confidence - observed) / counts.sum())


def reliability_curve(state: MetricState) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each filled bin's mean probability, its observed frequency, and its size."""
    table = state.table("reliability")
    counts, true_counts, confidence = table[:, table[0] > 0]
    return confidence / _CONFIDENCE_UNITS / counts, true_counts / counts, counts


CALIBRATION_ERROR = CalibrationError(
    "calibration_error", "calibration error", higher_is_better=False
)
