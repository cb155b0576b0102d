import pytest
from comparison_trials import WORLDS, gain_trials

from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.studies.compare import recommendation


@pytest.mark.parametrize(
    ("gain", "decision"),
    [
        ((5, 0.1, 9), "federate"),
        ((5, -0.1, 9), "collect more"),
        ((-1, -3, 0.9), "do not federate"),
        ((-5, -9, -1), "do not federate"),
        (None, "collect more"),
    ],
)
def test_the_decision_follows_the_interval(gain, decision):
    assert recommendation.decide(gain and Estimate(*gain)) == decision


def test_the_patients_needed_are_those_of_the_usual_power_formula():
    # A standard error of 2 on 100 patients is a deviation of 20, and (2.8 × 20 / 4)² is 196.
    sought, needed = recommendation.tested_needed(Estimate(4, 4 - 3.92, 4 + 3.92), 100)
    assert (sought, needed) == (4, pytest.approx(196, abs=0.1))


@pytest.mark.slow
def test_with_no_gain_five_folds_cover_the_truth_and_seldom_recommend_federating():
    figures = gain_trials(WORLDS["no gain, 300 patients"], 5, 200)
    assert abs(figures["gain"]) < 0.3
    assert figures["covered"] >= 92 and figures["federate"] <= 5


@pytest.mark.long
def test_five_folds_show_a_gain_of_five_points_more_often_than_one_split():
    one, five = (gain_trials(WORLDS["five points, 1,000 patients"], n, 60) for n in (1, 5))
    assert five["gain"] == pytest.approx(5, abs=0.5)
    assert five["federate"] > one["federate"] + 20 and five["width"] < 0.6 * one["width"]
