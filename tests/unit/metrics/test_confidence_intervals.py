import numpy as np
import pytest
from cohorts import cohort, covers, predictions
from scipy.special import ndtr

from fl_sim.metrics.accuracy import ACCURACY, BALANCED_ACCURACY
from fl_sim.metrics.auc import AUC
from fl_sim.metrics.rates import rates_by_class

METRICS = {metric.name: metric for metric in (ACCURACY, BALANCED_ACCURACY, AUC)}


@pytest.mark.parametrize("most_images", [1, 8])
def test_intervals_cover_the_truth_95_times_in_100(most_images):
    rng, recall, area = np.random.default_rng(0), ndtr(0.75), ndtr(1.5 / 2**0.5)
    ppv = 0.35 * recall / (0.35 * recall + 0.65 * (1 - recall))
    npv = 0.65 * recall / (0.65 * recall + 0.35 * (1 - recall))
    truths = {"sensitivity": recall, "specificity": recall, "ppv": ppv, "npv": npv, "auc": area}
    truths |= {"accuracy": recall, "balanced_accuracy": recall}
    covered, naive = {name: [] for name in truths}, []
    for _ in range(1000):
        (case,) = cohort(rng, 100, most_images)
        found = rates_by_class(case)[1] | {
            k: metric.estimate(case) for k, metric in METRICS.items()
        }
        for name, truth in truths.items():
            covered[name].append(covers(found[name], truth))
        naive.append(covers(ACCURACY.estimate(predictions(case.logits, case.labels)), recall))
    shares = {name: np.mean(one) for name, one in covered.items()}
    assert all(0.92 <= share <= 0.98 for share in shares.values()), shares
    assert (np.mean(naive) < 0.85) == (most_images > 1)  # as if a patient's images were independent
