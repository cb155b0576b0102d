"""Keeping test images that have copies in training from deciding a comparison.

A simulation knows each image's result, and leaves those images out. Real sites send sums and a
count, so there each interval is widened by the most that so many images could account for.
"""

from dataclasses import replace

import numpy as np

from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.state import EvaluationResults, MetricState, Predictions
from fl_sim.protocol.plan import Leaks


def without_leaked(found: EvaluationResults, leaks: Leaks) -> EvaluationResults | None:
    """Leave out the leaked test images. If that leaves none, there are no findings."""
    if not leaks.indices:
        return found
    kept = {}
    for name, own in found.clients.items():
        assert isinstance(own, Predictions)
        is_clean = ~np.isin(own.indices, leaks.indices)
        if is_clean.any():
            kept[name] = own.subset(is_clean)
    if not kept:
        return None
    validation = {name: one for name, one in found.own_validation.items() if name in kept}
    overall = Predictions.joined(list(kept.values()))
    return replace(found, overall=overall, clients=dict(kept), own_validation=validation)


def reach(leaks: Leaks, images: MetricState, score: str) -> float:
    """Bound the points of a score that the leaked images of real sites could account for."""
    sides = np.minimum(images.counts, images.images - images.counts)
    is_by_class = score != "accuracy" and sides.any()
    fewest = sides[sides > 0].min() if is_by_class else images.images
    return min(100, 100 * leaks.count / max(1, float(fewest)))


def widened(gap: Estimate, points: float) -> Estimate:
    return Estimate(gap.value, max(-100, gap.low - points), min(100, gap.high + points))


def about_leaks(leaks: Leaks) -> str:
    start = "test images have copies among the training or validation images"
    if leaks.indices:
        return f"{len(leaks.indices):,} {start}, so this answer leaves them out."
    if leaks.count:
        return (
            f"Up to {leaks.count:,} {start}, so each difference's interval is widened by all that "
            "they could account for. Remove the copies, and compare again."
        )
    return ""
