import numpy as np
import pytest
from cohorts import as_sums, cohort, covers, predictions, random_case
from scipy.special import ndtr, softmax
from sklearn import metrics

from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.differences import difference
from fl_sim.metrics.kappa import KAPPA, are_grades
from fl_sim.metrics.rates import predictive_values, rate
from fl_sim.tasks.multi_label import MultiLabel
from fl_sim.tasks.single_label import SingleLabel
from fl_sim.utils.errors import InputError

GRADES = tuple("01234")
REFERABLE = SingleLabel().positive(("4", "2", "3"), GRADES, False)
TRIALS = 400


def test_the_positive_classes_scores_are_scikit_learns_on_their_summed_probability():
    case = random_case(0, 5, 300)
    summed, is_ill = softmax(case.logits, axis=1)[:, 2:].sum(axis=1), case.labels >= 2
    called = summed > 0.5
    expected = {
        "sensitivity": metrics.recall_score(is_ill, called),
        "specificity": metrics.recall_score(~is_ill, ~called),
        "ppv": metrics.precision_score(is_ill, called),
        "npv": metrics.precision_score(~is_ill, ~called),
        "auc": metrics.roc_auc_score(is_ill, summed),
    }
    assert (called != (case.predicted >= 2)).any()  # so the likeliest class would not do
    for state in (REFERABLE.merged(case), as_sums(REFERABLE.merged(case))):
        scores = {name: one.value / 100 for name, one in REFERABLE.scores(state).items()}
        assert scores == pytest.approx(expected, abs=1e-4)


def test_a_patient_is_positive_if_any_image_is_and_is_judged_by_the_likeliest():
    chances = np.array([0.9, 0.1, 0.2, 0.3, 0.6, 0.4])
    logits = np.log(np.column_stack([1 - chances, chances]))
    case = predictions(logits, np.array([0, 1, 0, 0, 0, 0]), np.array([7, 7, 8, 8, 9, 9]))
    patients = SingleLabel().positive(["b"], "ab", False).by_patient(case)
    assert patients.labels.tolist() == [1, 0, 0]
    assert np.exp(patients.log_probabilities[:, 1]) == pytest.approx([0.9, 0.3, 0.6])
    averaged = SingleLabel().by_patient(case)  # the first patient's images disagree
    assert np.exp(averaged.log_probabilities[:, 1]) == pytest.approx([0.25, 0.5])


@pytest.mark.parametrize(
    ("names", "classes", "declared", "labels"),
    [
        (["ILL"], ("well", "ill"), False, (1,)),
        (["normal", "benign"], ("malignant", "normal, benign"), False, (1,)),
        (["1", "2"], ("none", "mild", "severe"), True, (1, 2)),
    ],
)
def test_positive_is_read_as_people_type_it(names, classes, declared, labels):
    assert SingleLabel().positive(names, classes, declared).labels == labels


@pytest.mark.parametrize(
    ("task", "names", "message"),
    [
        (SingleLabel(), ["sevre"], "Did you mean 'severe'"),
        (SingleLabel(), ["1"], "no class '1'"),
        (SingleLabel(), ["mild", "none", "severe"], "every class"),
        (MultiLabel(), ["mild", "severe"], "takes one label"),
    ],
)
def test_positive_that_does_not_suit_the_classes_is_refused(task, names, message):
    with pytest.raises(InputError, match=message):
        task.positive(names, ("mild", "none", "severe"), False)


def test_predictive_values_at_a_prevalence_follow_bayes_rule():
    values = predictive_values(Estimate(90, 90, 90), Estimate(80, 80, 80), 0.1)
    assert values["ppv"] == pytest.approx([100 * 9 / 27] * 3)
    assert values["npv"] == pytest.approx([100 * 72 / 73] * 3)
    perfect = predictive_values(Estimate(100, 90, 100), Estimate(100, 95, 100), 0.01)
    assert perfect["ppv"].low < 20 and perfect["ppv"][::2] == (100, 100)


def test_weighted_kappa_is_scikit_learns():
    case = random_case(1, 5, 200)
    expected = 100 * metrics.cohen_kappa_score(case.labels, case.predicted, weights="quadratic")
    assert KAPPA.estimate(case).value == pytest.approx(expected)
    assert KAPPA.estimate(as_sums(case)) == pytest.approx(KAPPA.estimate(case))


def test_classes_are_grades_only_if_they_are_numbered_or_listed():
    assert are_grades(GRADES, False) and are_grades(("G1", "G2", "G10"), False)
    assert are_grades(("0 none", "1 mild", "2 severe"), False)
    assert are_grades(("none", "mild", "severe"), True)
    assert not are_grades(("mild", "none", "severe"), False) and not are_grades("01", True)


def graded(rng, patients, most_images):
    owner = np.repeat(np.arange(patients), rng.integers(1, most_images + 1, patients))
    grades = rng.choice(5, patients, p=[0.4, 0.2, 0.2, 0.1, 0.1])[owner]
    seen = grades + 0.8 * rng.normal(size=patients)[owner] + 0.6 * rng.normal(size=len(owner))
    return predictions(-((seen[:, None] - np.arange(5)) ** 2) / 2, grades, owner)


@pytest.mark.parametrize("most_images", [1, 4])
def test_the_intervals_of_kappa_and_of_the_positive_classes_cover_the_truth(most_images):
    def estimates(case):
        by_patient = REFERABLE.scores(REFERABLE.by_patient(case))
        return [
            KAPPA.estimate(case),
            *REFERABLE.scores(REFERABLE.merged(case)).values(),
            *REFERABLE.at_prevalence(REFERABLE.merged(case), 0.05).values(),
            by_patient["sensitivity"],
            by_patient["auc"],
        ]

    rng = np.random.default_rng(0)
    truths = [one.value / 100 for one in estimates(graded(rng, 100_000, most_images))]
    trials = [estimates(graded(rng, 200, most_images)) for _ in range(TRIALS)]
    coverage = np.mean([list(map(covers, trial, truths)) for trial in trials], axis=0)
    assert ((coverage >= 0.92) & (coverage <= 0.98)).all(), coverage


def test_the_paired_interval_of_two_sensitivities_covers_the_truth():
    rng, sensitivity = np.random.default_rng(0), rate("sensitivity", 1)
    pairs = [cohort(rng, 200, 3, strengths=(1.5, 1)) for _ in range(TRIALS // 2)]
    gaps = [difference(sensitivity, [ours], [theirs]) for ours, theirs in pairs]
    assert 0.92 <= np.mean([covers(gap, ndtr(0.75) - ndtr(0.5)) for gap in gaps]) <= 0.98
