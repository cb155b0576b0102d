import math
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax
from sklearn import metrics

from fl_sim.metrics.state import Predictions, SummedState
from fl_sim.tasks.single_label import SingleLabel


def predictions(logits, labels):
    return Predictions(SingleLabel(), logits, labels, *[np.arange(len(labels))] * 2)


@given(seed=st.integers(0, 999), images=st.integers(1, 60), classes=st.integers(2, 6))
def test_scores_agree_with_scikit_learn(seed, images, classes):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(8, classes))[rng.integers(8, size=images)]  # with ties
    labels = rng.integers(rng.integers(1, classes + 1), size=images)
    ours, predicted, chances = (
        SingleLabel().score(predictions(logits, labels)),
        logits.argmax(1),
        softmax(logits, axis=1),
    )
    with warnings.catch_warnings(action="ignore"):
        assert ours["accuracy"] == pytest.approx(100 * metrics.accuracy_score(labels, predicted))
        assert ours["balanced_accuracy"] == pytest.approx(
            100 * metrics.balanced_accuracy_score(labels, predicted)
        )
        assert ours["macro_f1"] == pytest.approx(
            100 * metrics.f1_score(labels, predicted, average="macro")
        )
        assert ours["loss"] == pytest.approx(
            metrics.log_loss(labels, chances, labels=range(classes))
        )
    if len(present := np.unique(labels)) == 1:
        assert ours["auc"] is None
    else:
        areas = [metrics.roc_auc_score(labels == c, chances[:, c]) for c in present]
        assert ours["auc"] == pytest.approx(100 * np.mean(areas))


@pytest.mark.parametrize(("classes", "spread"), [(2, 0.3), (7, 3), (7, 100), (100, 3)])
def test_the_area_from_summed_histograms_is_close_to_the_exact_one(classes, spread):
    rng, task = np.random.default_rng(0), SingleLabel()
    labels = np.arange(600) % classes
    logits = spread * (rng.normal(size=(600, classes)) + np.eye(classes)[labels])
    one, two = (
        task.tables(predictions(logits[at], labels[at])) for at in np.split(np.arange(600), [250])
    )
    overall = task.overall(
        SummedState(task, {key: one[key] + two[key] for key in one}), range(classes)
    )
    # Probabilities would round to 1, and tie.
    log_odds = [logits[:, k] - logsumexp(np.delete(logits, k, 1), axis=1) for k in range(classes)]
    areas = metrics.roc_auc_score(np.eye(classes)[labels], np.column_stack(log_odds))
    assert overall["auc"] == pytest.approx(100 * areas, abs=0.1)


def test_written_probabilities_keep_their_order_however_small_they_are():
    logits = torch.tensor([[30.0, 0], [25, 0], [20, 0]])
    columns = SingleLabel().prediction_columns(logits, ("well", "ill"), None, True, ())
    expected = [math.exp(-30), math.exp(-25), math.exp(-20)]
    assert columns["probability of ill"] == pytest.approx(expected, rel=1e-3, abs=0)
