import numpy as np
import pytest
from cohorts import as_sums, cohort
from scipy.special import softmax
from sklearn import metrics

from fl_sim.metrics.thresholds import operating_point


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
    point = operating_point("ab"[label], label, wanted, val, test)
    assert (point.positive, point.threshold) == ("ab"[label], pytest.approx(expected, abs=3e-5))
    recall = metrics.recall_score(test.labels == label, chances[1] >= expected)
    assert point.test["sensitivity"].value == pytest.approx(100 * recall)
    summed = operating_point("ab"[label], label, wanted, as_sums(val), as_sums(test))
    assert expected - 0.001 < summed.threshold <= expected
    assert summed.validation["sensitivity"].value >= wanted
    assert summed.test["sensitivity"].value == pytest.approx(100 * recall, abs=1)
