"""Keeping test images that have copies in training from deciding a comparison.

A simulation knows each image's result, and leaves those images out. Real sites send sums and a
count, so there each interval is widened by the most that so many images could account for.
"""

from dataclasses import replace

import numpy as np

from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.results import EvaluationResults
from fl_sim.metrics.state import MetricState, Predictions
from fl_sim.protocol.plan import Leaks


def without_leaked(results: EvaluationResults, leaks: Leaks) -> EvaluationResults | None:
    """Leave out the leaked test images. Return None if that leaves none."""
    if not leaks.indices:
        return results
    kept = {}
    for name, predictions in results.clients.items():
        assert isinstance(predictions, Predictions)
        is_clean = ~np.isin(predictions.indices, leaks.indices)
        if is_clean.any():
            kept[name] = predictions.subset(is_clean)
    if not kept:
        return None
    validation = {name: state for name, state in results.own_validation.items() if name in kept}
    overall = Predictions.joined(list(kept.values()))
    return replace(results, overall=overall, clients=dict(kept), own_validation=validation)


def max_effect(leaks: Leaks, state: MetricState, metric: Metric) -> float:
    """Bound the points of a score that the leaked images of real sites could account for."""
    # A metric that weighs the classes alike rests on each one's positives or negatives, if fewer.
    smaller_groups = np.minimum(state.counts, state.images - state.counts)
    fewest = state.images
    if metric.needs_every_class and smaller_groups.any():
        fewest = smaller_groups[smaller_groups > 0].min()
    return min(100, 100 * leaks.count / max(1, float(fewest)))


def widened(gap: Estimate, points: float) -> Estimate:
    return Estimate(gap.value, max(-100, gap.low - points), min(100, gap.high + points))


def describe_leaks(leaks: Leaks) -> str:
    """Say how the answer allows for leaked images, or return "" if there are none."""
    start = "test images have copies among the training or validation images"
    if leaks.indices:
        return f"{len(leaks.indices):,} {start}, so this answer leaves them out."
    if leaks.count:
        return (
            f"Up to {leaks.count:,} {start}, so each difference's interval is widened by all that "
            "they could account for. Remove the copies, and compare again."
        )
    return ""
