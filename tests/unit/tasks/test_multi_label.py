import numpy as np
import pytest
import torch
from scipy.special import ndtr

from fl_sim.metrics import differences
from fl_sim.metrics.auc import AUC
from fl_sim.metrics.state import Predictions, SummedState
from fl_sim.tasks.multi_label import MultiLabel


def test_balanced_weights_make_each_side_of_each_finding_count_alike():
    targets = np.array([[1, 0], [0, 0], [0, 0], [0, 0]], np.float32)
    weights = torch.from_numpy(MultiLabel().class_weights(targets, 2))
    loss = MultiLabel().loss(torch.ones(4, 2), torch.from_numpy(targets), weights)
    hit, miss = np.log1p(np.exp([-1, 1]))
    assert loss.item() == pytest.approx(((hit + miss) / 2 + miss) / 2)


@pytest.mark.long
def test_intervals_cover_the_truth_when_findings_and_a_patients_images_go_together():
    rng, task = np.random.default_rng(0), MultiLabel()
    truths = {"accuracy": ndtr(0.75), "balanced_accuracy": ndtr(0.75), "auc": ndtr(1.5 / 2**0.5)}
    exact, summed, gaps = [], [], []
    for _ in range(300):
        patients = np.arange(80).repeat(rng.integers(1, 4, 80))

        def alike(patients=patients):
            return (
                rng.normal(size=(80, 1))[patients] + rng.normal(size=(len(patients), 3))
            ) / 2**0.5

        labels = (alike() > 0.4).astype(np.float32)
        one, other = (
            Predictions(task, (2 * labels - 1) * (0.75 + alike()), labels, patients, patients)
            for _ in "ab"
        )
        sums = SummedState(task, task.tables(one))
        for covered, metric_state in ((exact, one), (summed, sums)):
            found = {
                metric.name: metric.estimate(metric_state)
                for metric in task.reported_metrics
                if metric.name in truths
            }
            covered.append([found[k].low <= 100 * truths[k] <= found[k].high for k in truths])
        gap = differences.difference(AUC, [one], [other])
        gaps.append(gap.low <= 0 <= gap.high)
    shares = [*np.mean(exact, axis=0), np.mean(gaps)]
    assert all(0.92 <= share <= 0.98 for share in shares), shares
    assert np.mean(summed, axis=0).min() >= 0.92
