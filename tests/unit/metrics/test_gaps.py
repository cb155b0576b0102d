from dataclasses import replace

import numpy as np
import pytest
from cohorts import cohort, covers
from scipy.special import ndtr
from scipy.stats import binomtest

from fl_sim.metrics.breakdown import GroupRow, ScoreOptions
from fl_sim.metrics.confidence_intervals import Estimate, newcombe, wilson
from fl_sim.metrics.gaps import largest_gaps
from fl_sim.metrics.rates import rate
from fl_sim.metrics.results import EvaluationResults
from fl_sim.settings.fields import Settings
from fl_sim.tasks.single_label import SingleLabel

OPTIONS = ScoreOptions.of(SingleLabel(), Settings(positive="ill"), ("well", "ill"))
SENSITIVITY = rate("sensitivity", 1)


def at_random(rng, case, columns):
    """Give each patient a value in each column. The columns have two to four, of unequal sizes."""
    subgroups = {}
    for column in range(columns):
        shares = np.arange(1, 3 + column % 3)
        values = rng.choice(len(shares), case.patients.max() + 1, p=shares / shares.sum())
        subgroups[f"column {column}"] = {
            str(value): np.flatnonzero(values[case.patients] == value) for value in set(values)
        }
    return subgroups


def results_of(case, subgroups):
    return EvaluationResults(("well", "ill"), case, {}, options=OPTIONS, subgroups=subgroups)


@pytest.mark.parametrize(
    ("columns", "trials"), [(1, 300), pytest.param(12, 200, marks=pytest.mark.long)]
)
def test_where_no_subgroup_differs_at_most_one_report_in_twenty_names_one(columns, trials):
    rng, named = np.random.default_rng(0), 0
    for _ in range(trials):
        (case,) = cohort(rng, 300, 3)
        named += bool(results_of(case, at_random(rng, case, columns)).warnings())
    assert named <= 0.06 * trials


def test_a_harder_subgroup_is_named_among_many_columns():
    rng = np.random.default_rng(0)
    (case,) = cohort(rng, 800, 2, strengths=(2,))
    subgroups = at_random(rng, case, 6)
    logits = case.logits.copy()
    logits[subgroups["column 1"]["2"], 1] += 1  # more false alarms
    (warning,) = results_of(replace(case, logits=logits), subgroups).warnings()
    assert "specificity is clearly worse where column 1 is '2'" in warning


def row(hits, count):
    return GroupRow(count, count, {"sensitivity": wilson(hits / count, count)}, {"sensitivity"})


def test_a_gaps_interval_is_newcombes_at_bonferronis_level():
    counts = {"a": (50, 50), "b": (40, 50), "c": (30, 60)}
    rows = {value: row(*pair) for value, pair in counts.items()}
    (gap,) = largest_gaps({"camera": rows}, [SENSITIVITY])
    ends = [binomtest(*counts[value]).proportion_ci(1 - 0.05 / 3, "wilson") for value in "ac"]
    best, worst = (Estimate(v, 100 * one.low, 100 * one.high) for v, one in zip((100, 50), ends))  # noqa: B905
    assert (gap.worse, gap.better) == ("c", "a")
    assert gap.size == pytest.approx(newcombe(best, worst))


def test_the_gap_between_two_subgroups_covers_the_truth():
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        (easy,), (hard,) = cohort(rng, 300, 3, (2.5,)), cohort(rng, 200, 3, (0.5,))
        rows = {
            name: GroupRow(0, 0, {"sensitivity": SENSITIVITY.estimate(case)}, {"sensitivity"})
            for name, case in (("easy", easy), ("hard", hard))
        }
        (gap,) = largest_gaps({"kind": rows}, [SENSITIVITY])
        covered.append(covers(gap.size, ndtr(1.25) - ndtr(0.25)))
    assert 0.92 <= np.mean(covered) <= 0.98
