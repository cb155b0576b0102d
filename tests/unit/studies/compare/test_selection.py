import pytest
from comparison_trials import FIELDS, choice_trials


def test_of_five_equal_candidates_the_simplest_wins_more_often_than_not():
    figures = choice_trials(FIELDS["five equal"], 150)
    assert figures["simplest"] > 50
    assert figures["simplest by best score"] == pytest.approx(20, abs=8)


@pytest.mark.parametrize("field", ["each a little better", "the last clearly better"])
def test_the_rule_loses_less_than_a_standard_error_to_taking_the_best(field):
    figures = choice_trials(FIELDS[field], 150)
    assert 0 < figures["lost"] < figures["standard error"]
    assert figures["simplest"] < 25
