import numpy as np
import pytest
from cohorts import as_sums, predictions, random_case
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from fl_sim.metrics.accuracy import ACCURACY, BALANCED_ACCURACY
from fl_sim.metrics.auc import AUC
from fl_sim.metrics.rates import rates_by_class

METRICS = {metric.name: metric for metric in (ACCURACY, BALANCED_ACCURACY, AUC)}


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


def test_a_rate_with_nothing_to_count_is_undefined_and_a_perfect_one_is_not_certain():
    case = predictions(np.eye(3)[[0, 0, 1, 1]], np.array([0, 0, 1, 1]))
    assert rates_by_class(case)[2]["sensitivity"] is None
    assert AUC.of_class(2).estimate(case) is None
    assert all(
        one.estimate(case).value == 100 > 70 > one.estimate(case).low for one in METRICS.values()
    )
