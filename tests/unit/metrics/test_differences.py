"""Scores against scikit-learn and SciPy, and intervals against a known truth."""

import numpy as np
import pytest
from cohorts import as_sums, cohort, covers, predictions
from scipy import stats
from scipy.special import ndtr, ndtri

from fl_sim.metrics import differences
from fl_sim.metrics.accuracy import ACCURACY, BALANCED_ACCURACY
from fl_sim.metrics.auc import AUC

METRICS = {metric.name: metric for metric in (ACCURACY, BALANCED_ACCURACY, AUC)}


@pytest.mark.parametrize("most_images", [1, 8])
@pytest.mark.long
def test_paired_intervals_cover_the_true_difference_95_times_in_100(most_images, monkeypatch):
    monkeypatch.setattr(differences, "_RESAMPLES", 300)
    rng, gain = np.random.default_rng(0), ndtr(0.9) - ndtr(0.6)
    truths = {"accuracy": gain, "balanced_accuracy": gain}
    truths["auc"] = ndtr(1.8 / 2**0.5) - ndtr(1.2 / 2**0.5)
    covered = {name: [] for name in truths}
    for _ in range(400):
        sites = [cohort(rng, 50, most_images, (1.8, 1.2), first=first) for first in (0, 50)]
        for name, truth in truths.items():
            covered[name].append(
                covers(differences.difference(METRICS[name], *zip(*sites, strict=True)), truth)
            )
    shares = {name: np.mean(one) for name, one in covered.items()}
    assert all(0.92 <= share <= 0.98 for share in shares.values()), shares


def test_the_paired_interval_is_close_to_scipys_bootstrap():
    ours, theirs = cohort(np.random.default_rng(0), 300, 1, (1.8, 1.2))

    def gap(labels, one, other):
        ranks = stats.rankdata(one, axis=-1) - stats.rankdata(other, axis=-1)
        return 100 * (ranks * labels).sum(-1) / (labels.sum(-1) * (1 - labels).sum(-1))

    data = ours.labels, ours.logits[:, 1], theirs.logits[:, 1]
    reference = stats.bootstrap(
        data, gap, paired=True, method="percentile", n_resamples=2000, rng=0
    )
    expected = [gap(*data), *reference.confidence_interval]
    assert differences.difference(AUC, [ours], [theirs]) == pytest.approx(expected, abs=0.5)


def test_from_sums_intervals_are_no_narrower_and_few_patients_give_none():
    ours, theirs = cohort(np.random.default_rng(0), 200, 4, (1.8, 1.2))
    for name in METRICS:
        paired = differences.difference(METRICS[name], [ours], [theirs])
        summed = differences.difference(METRICS[name], [as_sums(ours)], [as_sums(theirs)])
        assert summed.value == pytest.approx(paired.value, abs=0.1)
        assert summed.low < paired.low < paired.high < summed.high
    few = cohort(np.random.default_rng(0), 9, 20, (1.8, 1.2))
    assert differences.difference(ACCURACY, few[:1], few[1:]) is None


@pytest.mark.long
def test_areas_and_their_differences_are_covered_when_most_classes_have_one_image():
    rng, classes, covered = np.random.default_rng(0), 30, []
    for _ in range(300):
        labels = rng.integers(classes, size=30)
        one, other = (
            predictions(rng.normal(size=(30, classes)), labels, np.arange(30)) for _ in "ab"
        )
        area, gap = AUC.estimate(one), differences.difference(AUC, [one], [other])
        covered.append([area.low <= 50 <= area.high, gap.low <= 0 <= gap.high])
    assert all(0.92 <= share <= 0.98 for share in np.mean(covered, axis=0))


@pytest.mark.parametrize(
    ("images", "positives", "areas"),
    [(100, 30, (0.97, 0.99)), (40, 10, (0.95, 0.98)), (20, 5, (0.95, 0.98)), (40, 5, (0.8, 0.8))],
)
@pytest.mark.long
def test_differences_are_covered_for_good_models_and_rare_classes(images, positives, areas):
    rng, labels, covered = np.random.default_rng(0), (np.arange(images) < positives) * 1, []
    for _ in range(300):
        noise = rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], images).T
        odds = noise + np.sqrt(2) * ndtri(areas)[:, None] * labels
        one, other = ([predictions(np.outer(o, [0, 1]), labels, np.arange(images))] for o in odds)
        gap = differences.difference(AUC, one, other)
        covered.append(gap.low < 100 * (areas[0] - areas[1]) < gap.high)
    assert np.mean(covered) >= 0.92
