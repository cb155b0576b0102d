"""Scores against scikit-learn and SciPy, and intervals against a known truth."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import ndtr, ndtri, softmax
from sklearn import metrics
from sklearn.calibration import calibration_curve

from fl_sim.metrics import differences
from fl_sim.metrics.accuracy import ACCURACY, BALANCED_ACCURACY
from fl_sim.metrics.auc import AUC, beats_chance, curves
from fl_sim.metrics.calibration import CALIBRATION_ERROR, reliability_curve
from fl_sim.metrics.rates import rates_by_class
from fl_sim.metrics.state import Predictions, SummedState
from fl_sim.metrics.thresholds import operating_point
from fl_sim.tasks.single_label import SingleLabel

METRICS = {metric.name: metric for metric in (ACCURACY, BALANCED_ACCURACY, AUC)}


def predictions(logits, labels, patients=None):
    indices = np.arange(len(labels))
    return Predictions(
        SingleLabel(), logits, labels, indices, indices if patients is None else patients
    )


def as_sums(one):
    return SummedState(one.task, one.task.tables(one))


def random_case(seed, classes, images=80):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(images) % classes)
    return predictions(
        rng.normal(size=(images, classes)).round(1) + np.eye(classes)[labels], labels
    )


CASES = given(seed=st.integers(0, 999), classes=st.integers(2, 5))


@CASES
def test_rates_and_their_intervals_are_scikit_learns_and_scipys(seed, classes):
    case = random_case(seed, classes)
    tables = metrics.multilabel_confusion_matrix(case.labels, case.predicted)
    for metric_state in (case, as_sums(case)):
        for ((tn, fp), (fn, tp)), ours in zip(tables, rates_by_class(metric_state), strict=True):
            pairs = {
                "sensitivity": (tp, fn),
                "specificity": (tn, fp),
                "ppv": (tp, fp),
                "npv": (tn, fn),
            }
            for name, (hits, misses) in pairs.items():
                test = stats.binomtest(hits, hits + misses)
                expected = [test.statistic, *test.proportion_ci(method="wilson")]
                assert ours[name] == pytest.approx(100 * np.array(expected))
        assert [
            ACCURACY.estimate(metric_state)[0],
            BALANCED_ACCURACY.estimate(metric_state)[0],
        ] == pytest.approx(
            [
                100 * score(case.labels, case.predicted)
                for score in (metrics.accuracy_score, metrics.balanced_accuracy_score)
            ]
        )


@CASES
def test_curves_areas_and_calibration_are_scikit_learns(seed, classes):
    rng, case = np.random.default_rng(seed), random_case(seed, classes)
    tied = rng.integers(20, size=80)  # whole rows, which tie however a softmax is rounded
    case = predictions((case.logits + rng.normal(size=case.logits.shape))[tied], case.labels)
    chances, own = softmax(case.logits, axis=1), case.labels == 1
    false, true, precision = curves(case, 1)
    roc = metrics.roc_curve(own, chances[:, 1], drop_intermediate=False)
    np.testing.assert_allclose([false, true], roc[:2])
    np.testing.assert_allclose(
        precision[::-1], metrics.precision_recall_curve(own, chances[:, 1])[0]
    )
    area = 100 * metrics.roc_auc_score(np.eye(classes)[case.labels], chances)
    assert AUC.estimate(case).value == pytest.approx(area)
    assert AUC.estimate(as_sums(case)).value == pytest.approx(area, abs=0.5)
    held, claimed = (
        (own, chances[:, 1]) if classes == 2 else (case.predicted == case.labels, chances.max(1))
    )
    frequency, confidence = calibration_curve(held, claimed, n_bins=10)
    np.testing.assert_allclose(reliability_curve(case)[:2], [confidence, frequency], atol=1e-8)
    sizes = np.histogram(claimed, 10, (0, 1))[0]
    error = sizes[sizes > 0] @ np.abs(frequency - confidence) / 80
    assert CALIBRATION_ERROR.value(as_sums(case)) == pytest.approx(100 * error, abs=1e-5)


def test_a_rate_with_nothing_to_count_is_undefined_and_a_perfect_one_is_not_certain():
    case = predictions(np.eye(3)[[0, 0, 1, 1]], np.array([0, 0, 1, 1]))
    assert rates_by_class(case)[2]["sensitivity"] is None
    assert AUC.estimate(case, labels=[2]) is None
    assert all(
        one.estimate(case).value == 100 > 70 > one.estimate(case).low for one in METRICS.values()
    )


def cohort(rng, patients, most_images, strengths=(1.5,), prevalence=0.35, first=0):
    """Each image's score has variance 1, of which 0.6 is its patient's. The models share half."""
    owner = np.repeat(np.arange(patients), rng.integers(1, most_images + 1, patients))
    labels = (rng.random(patients) < prevalence).astype(int)[owner]

    def noise():
        return 0.6**0.5 * rng.normal(size=patients)[owner] + 0.4**0.5 * rng.normal(size=len(owner))

    common = noise()
    margins = [one * (labels - 0.5) + (common + noise()) / 2**0.5 for one in strengths]
    return [predictions(np.column_stack([0 * m, m]), labels, first + owner) for m in margins]


def covers(estimate, truth):
    return estimate.low <= 100 * truth <= estimate.high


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


@pytest.mark.parametrize("most_images", [1, 8])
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


@pytest.mark.parametrize("most_images", [1, 8])
def test_knowing_a_sites_usual_class_does_not_beat_chance(most_images):
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(400):
        sites = []
        for first, prevalence in ((0, 0.1), (50, 0.9)):
            (one,) = cohort(rng, 50, most_images, (0,), prevalence, first)
            sites.append(
                predictions(np.add(one.logits, [0, 10 * prevalence]), one.labels, one.patients)
            )
        verdicts.append(beats_chance(*sites))
    assert AUC.estimate(Predictions.joined(sites)).value > 80
    assert np.mean(verdicts) < 0.045
    assert beats_chance(*cohort(rng, 100, most_images))


@pytest.mark.parametrize("wanted", [50, 90, 100])
@pytest.mark.parametrize("label", [0, 1])
def test_the_threshold_is_the_highest_that_reaches_the_wanted_sensitivity(wanted, label):
    rng = np.random.default_rng(0)
    (val,), (test,) = cohort(rng, 200, 1), cohort(rng, 300, 1)
    chances = [softmax(one.logits, axis=1)[:, label] for one in (val, test)]
    _, true, thresholds = metrics.roc_curve(
        val.labels == label, chances[0], drop_intermediate=False
    )
    expected = thresholds[np.argmax(true >= wanted / 100)]
    point = operating_point(("a", "b"), label, wanted, val, test)
    assert (point.positive, point.threshold) == ("ab"[label], pytest.approx(expected, abs=3e-5))
    recall = metrics.recall_score(test.labels == label, chances[1] >= expected)
    assert point.test["sensitivity"].value == pytest.approx(100 * recall)
    summed = operating_point(("a", "b"), label, wanted, as_sums(val), as_sums(test))
    assert expected - 0.001 < summed.threshold <= expected
    assert summed.validation["sensitivity"].value >= wanted
    assert summed.test["sensitivity"].value == pytest.approx(100 * recall, abs=1)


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
def test_differences_are_covered_for_good_models_and_rare_classes(images, positives, areas):
    rng, labels, covered = np.random.default_rng(0), (np.arange(images) < positives) * 1, []
    for _ in range(300):
        noise = rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], images).T
        odds = noise + np.sqrt(2) * ndtri(areas)[:, None] * labels
        one, other = ([predictions(np.outer(o, [0, 1]), labels, np.arange(images))] for o in odds)
        gap = differences.difference(AUC, one, other)
        covered.append(gap.low < 100 * (areas[0] - areas[1]) < gap.high)
    assert np.mean(covered) >= 0.92
