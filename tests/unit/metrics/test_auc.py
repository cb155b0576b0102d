import numpy as np
import pytest
from cohorts import as_sums, cohort, predictions, random_case
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics
from sklearn.calibration import calibration_curve

from fl_sim.metrics.auc import AUC, beats_chance, curves
from fl_sim.metrics.calibration import CALIBRATION_ERROR, reliability_curve
from fl_sim.metrics.state import Predictions, SummedState
from fl_sim.tasks.single_label import SingleLabel

CASES = given(seed=st.integers(0, 999), classes=st.integers(2, 5))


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


def test_a_patient_at_several_sites_counts_once():
    """Each of 40 patients has an image at each of four sites. Labels are unrelated to scores."""
    rng, patients, covered, above_chance = np.random.default_rng(0), np.arange(40), [], []
    for _ in range(300):
        logits = np.column_stack([np.zeros(40), rng.normal(size=40)])
        site = Predictions(SingleLabel(), logits, rng.permutation(40) % 2, patients, patients)
        auc = AUC.estimate(*[site] * 4)
        covered.append(auc.low <= 50 <= auc.high)
        above_chance.append(beats_chance(*[site] * 4))
    assert 0.92 <= np.mean(covered) <= 0.98 and np.mean(above_chance) <= 0.05


@pytest.mark.parametrize("classes", [2, 3])
def test_probabilities_that_round_to_one_keep_their_order(classes):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=200)
    logits = np.zeros((200, classes))
    logits[:, 1] = 100 * rng.normal(labels + 2)
    confident = Predictions(SingleLabel(), logits, labels, np.arange(200), np.arange(200))
    expected = 100 * metrics.roc_auc_score(labels, logits[:, 1])
    assert AUC.of_class(1).value(confident) == pytest.approx(expected)
    sums = SummedState(confident.task, confident.task.tables(confident))
    assert AUC.of_class(1).value(sums) == pytest.approx(expected, abs=0.1)
