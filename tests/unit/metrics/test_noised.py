"""Scores from a site with a privacy limit: bounded, noised, marked, and with honest intervals."""

import math

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn import metrics as sklearn

from fl_sim.metrics import noised
from fl_sim.metrics.accuracy import ACCURACY
from fl_sim.metrics.auc import beats_chance
from fl_sim.metrics.noised import NoisedState
from fl_sim.metrics.noised_tables import ClassLayout
from fl_sim.metrics.rates import rates_by_class
from fl_sim.metrics.state import Predictions, SummedState
from fl_sim.privacy.secure_random import Stream, simulated_secret
from fl_sim.tasks.multi_label import MultiLabel
from fl_sim.tasks.single_label import SingleLabel

NAMES = ("answers", "confusion", "ranks")
LAYOUTS = [
    ClassLayout(SingleLabel(), 2),
    ClassLayout(SingleLabel(), 5),
    ClassLayout(MultiLabel(), 3),
]


def draw(rng, layout, patients, most_images=1, skill=1.5):
    """Draw logits, labels and patients. A patient's images have one label, and fare alike."""
    owners = np.repeat(np.arange(patients), rng.integers(1, most_images + 1, patients))
    if isinstance(layout.task, MultiLabel):
        labels = (rng.random((patients, layout.classes)) < 0.3).astype(float)
        signal = labels - 0.5
    else:
        labels = rng.integers(layout.classes, size=patients)
        signal = np.eye(layout.classes)[labels]
    logits = (skill * signal + rng.normal(0, 0.9, signal.shape))[owners]
    return logits + rng.normal(0, 0.4, logits.shape), labels[owners], owners


def predictions(layout, logits, labels, patients):
    return Predictions(layout.task, logits, labels, np.arange(len(labels)), patients)


def released(layout, case, noise, seed=0):
    sent = layout.noised(
        layout.tally(predictions(layout, *case)), NAMES, noise, Stream(simulated_secret(seed))
    )
    return NoisedState.received(sent, layout)


def truth(layout, logits, labels):
    if isinstance(layout.task, MultiLabel):
        called = logits >= 0
        recalls = [
            sklearn.balanced_accuracy_score(*pair) for pair in zip(labels.T, called.T, strict=True)
        ]
        balanced, area = np.mean(recalls), sklearn.roc_auc_score(labels, logits)
        has, found = labels[:, 1] > 0, called[:, 1]
    else:
        called, odds = logits.argmax(1), softmax(logits.astype(float), axis=1)
        balanced = sklearn.balanced_accuracy_score(labels, called)
        area = sklearn.roc_auc_score(np.eye(layout.classes)[labels], odds)
        has, found = labels == 1, called == 1
    shares = [np.mean(called == labels), balanced, area, found[has].mean(), 1 - found[~has].mean()]
    return 100 * np.array(shares)


def estimates(sums):
    rates = rates_by_class(sums)[1]
    return [
        *(metric.estimate(sums) for metric in sums.task.reported_metrics),
        rates["sensitivity"],
        rates["specificity"],
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_patient_moves_the_tables_by_more_than_their_noise_allows(layout):
    logits, labels, owners = draw(np.random.default_rng(0), layout, 30, most_images=6)
    whole, moves = layout.tally(predictions(layout, logits, labels, owners)), []
    for patient in range(30):
        rest = layout.tally(predictions(layout, logits, labels, owners).subset(owners != patient))
        shifts = [(whole[name] - rest[name]) / layout.deviation(name, 1, 3) for name in NAMES]
        moves.append(math.sqrt(sum(np.sum(shift**2) for shift in shifts)))
    assert max(moves) == pytest.approx(1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_with_next_to_no_noise_the_scores_are_scikit_learns_and_the_interval_is_wilsons(layout):
    logits, labels, _ = case = draw(np.random.default_rng(1), layout, 400)
    found, expected = estimates(released(layout, case, 0.001)), truth(layout, logits, labels)
    for at, (estimate, value) in enumerate(zip(found, expected, strict=True)):
        assert estimate.value == pytest.approx(
            value, abs=2 if at == 2 else 0.02
        )  # the AUC has bins
    if not isinstance(layout.task, MultiLabel):
        wilson = stats.binomtest(round(4 * expected[0]), 400).proportion_ci(method="wilson")
        assert found[0][1:] == pytest.approx([100 * one for one in wilson], abs=0.05)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("patients", "most_images", "noise"), [(40, 1, 1.43), (150, 4, 3.8)])
@pytest.mark.long
def test_intervals_cover_the_truth_with_the_noise_and_would_not_without_it(
    layout, patients, most_images, noise
):
    rng = np.random.default_rng(2)
    expected = truth(layout, *draw(rng, layout, 100_000)[:2])
    covered, plainly, widths = [[] for _ in expected], [], []
    for trial in range(120):
        cases = [draw(rng, layout, patients, most_images) for _ in range(2)]
        sums = noised.total(
            [released(layout, one, noise, 2 * trial + at) for at, one in enumerate(cases)]
        )
        for hits, estimate, value in zip(covered, estimates(sums), expected, strict=True):
            if estimate:
                hits.append(estimate.low <= value <= estimate.high)
        quiet = NoisedState(
            layout.task, layout, sums.tables, {k: 0 * v for k, v in sums.variances.items()}
        )
        plainly.append(estimates(quiet)[1])
        widths.append(np.diff(ACCURACY.estimate(sums)[1:]))
    assert all(np.mean(hits) >= 0.92 for hits in covered if len(hits) > 50)
    assert len(covered[0]) == 120 and np.mean(widths) < 30
    if layout.classes == 5:
        assert np.mean([one.low <= expected[1] <= one.high for one in plainly]) < 0.85


def test_a_site_with_exact_sums_is_added_to_the_noised_ones():
    layout, rng = LAYOUTS[0], np.random.default_rng(3)
    first, second = (draw(rng, layout, 300) for _ in range(2))
    sums = noised.total(
        [
            released(layout, first, 0.001),
            SummedState(layout.task, layout.task.tables(predictions(layout, *second))),
        ]
    )
    joined = (np.concatenate(pair) for pair in zip(first[:2], second[:2], strict=True))
    assert [one.value for one in estimates(sums)] == pytest.approx(truth(layout, *joined), abs=2)
    assert sums.images == 600


def test_an_auc_that_could_be_anything_is_not_shown_and_the_recalls_can_still_show_learning():
    layout = ClassLayout(SingleLabel(), 2)
    ranks = np.zeros(layout.shape("ranks"))
    ranks[0, :, 4] = 40  # every unit is in one bin
    tables = {
        "answers": np.array([72.0, 8]),
        "confusion": np.array([[36.0, 4], [4, 36]]),
        "ranks": ranks,
    }
    sums = NoisedState(
        layout.task, layout, tables, {name: np.full(one.shape, 4.0) for name, one in tables.items()}
    )
    assert layout.task.assess(sums, ("ill", "well")).auc is None and beats_chance(sums)
    tables["confusion"] = np.array([[72.0, 0], [8, 0]])
    assert not beats_chance(NoisedState(layout.task, layout, tables, sums.variances))
