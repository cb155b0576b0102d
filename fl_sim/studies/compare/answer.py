"""A comparison's answer, in sentences that a clinician or a committee can read."""

import math
from collections.abc import Sequence

import numpy as np

from fl_sim.metrics.auc import AUC
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.noised import is_noised
from fl_sim.metrics.state import MetricState, Predictions, pooled
from fl_sim.reports.score_tables import with_interval
from fl_sim.studies.compare.leakage import describe_leaks
from fl_sim.studies.compare.outcome import Outcome
from fl_sim.studies.compare.selection import validation_score
from fl_sim.studies.sweep.results import Run
from fl_sim.utils.errors import listing, plural

_SCOPES = {
    "federated": "federated",
    "alone": "trained by each site alone",
    "pooled": "trained on the pooled images",
}
_MAX_SITES_IN_WORDS = 6
_MAX_CLASSES_IN_WORDS = 3
_NEGLIGIBLE = 1  # percentage point


def answer(outcome: Outcome) -> list[str]:
    """Write the answer's paragraphs, each with its conclusion first."""
    if outcome.leaks.unused_patients:
        return [
            "These data cannot tell whether anything was learned. They seem to name patients whose "
            "images are in both training and test, and a model can score well by knowing those.",
            "Do not deploy any of these models on this evidence. Do as the warning says, and "
            "compare again.",
        ]
    leaks = describe_leaks(outcome.leaks)
    if outcome.winner.results and outcome.leaks.indices and not outcome.results(outcome.winner):
        return [f"These data cannot tell whether anything was learned. All {leaks}"]
    if outcome.learned:
        paragraphs = [
            _against_alone(outcome),
            _against_pooling(outcome),
            _what_to_deploy(outcome),
            _by_site(outcome),
            _uncertainty(outcome),
        ]
    else:
        paragraphs = _nothing_learned(outcome)
    if leaks:
        paragraphs.append(leaks)
    return paragraphs


def direction(gap: Estimate | None) -> int:
    """Return 1 if a difference is surely positive, -1 if surely negative, and otherwise 0."""
    if gap and gap.low > 0:
        return 1
    if gap and gap.high < 0:
        return -1
    return 0


def _described(run: Run) -> str:
    return f"{run.cell.method}, {_SCOPES[run.cell.varied['scope']]}"


def _nothing_learned(outcome: Outcome) -> list[str]:
    refusal = "Do not deploy any of these models."
    if not outcome.winner.results:
        return [
            "No intervals can be given, since the sites sent no tables of counts: their policies "
            "withhold them, or the classes are too many. The candidates' own reports have scores.",
            "Do not deploy any of these models on this evidence alone.",
        ]
    auc = outcome.score(outcome.winner, AUC)
    if is_noised(outcome.winner.results.overall):
        return [
            "The noised scores cannot show that anything was learned. The candidate that did best "
            f"on validation has an AUC of {with_interval(auc)}, and guessing gives 50.",
            "Do not deploy any of these models on this evidence alone. Each site can see its own "
            "exact scores, with `fl-sim report KIT --run ID`.",
        ]
    if not auc:
        return [
            "These data cannot tell whether anything was learned: no site has results on test "
            "images of two classes, and knowing a site's one class takes no image.",
            refusal,
        ]
    on_pool = outcome.best("pooled")
    if outcome.beats_chance(on_pool):
        cause = (
            f"The pooled images do give an AUC of {with_interval(outcome.score(on_pool, AUC))}, "
            "so more rounds or another method may help."
        )
    else:
        cause = (
            "The labels may not follow from the images, the images may be too few, or training "
            "may have been too short."
        )
    return [
        "Nothing was learned that these data can show. The candidate that did best on validation "
        f"images has an AUC of {with_interval(auc)} on the test images, and guessing gives 50.",
        f"{refusal} {cause}",
    ]


def _against_alone(outcome: Outcome) -> str:
    gap = outcome.over_alone
    if not gap:
        return "These data cannot tell whether federating beats each site alone."
    opening = {
        1: "Federating beats each site alone, taking the sites together.",
        0: "These data cannot tell whether federating beats each site alone.",
        -1: "Federating does worse than each site alone, taking the sites together.",
    }[direction(gap)]
    return f"{opening} {_figures(outcome, 'alone', gap)}"


def _against_pooling(outcome: Outcome) -> str:
    if outcome.winner.plan.settings.federation:
        return "Pooling was not tried, since no image may leave a real site."
    gap = outcome.over_pooled
    if not gap:
        return "These data cannot tell how far federating is from pooling all the images."
    if max(-gap.low, gap.high) < _NEGLIGIBLE:
        opening = "Federating equals pooling all the images, to within a point."
    else:
        opening = {
            1: "Federating does better than pooling all the images.",
            0: "These data cannot tell federating from pooling all the images: it is at most "
            f"{-gap.low:z.1f} points behind.",
            -1: f"Federating is {-gap.value:.1f} points behind pooling all the images.",
        }[direction(gap)]
    return f"{opening} {_figures(outcome, 'pooled', gap)}"


def _figures(outcome: Outcome, scope: str, gap: Estimate) -> str:
    ours = outcome.score(outcome.best("federated"))
    theirs = outcome.score(outcome.best(scope))
    assert ours and theirs
    return (
        f"The {outcome.metric.words} is {ours.value:.1f} federated and "
        f"{theirs.value:.1f} {scope}, a difference of {with_interval(gap, '+')}."
    )


def _what_to_deploy(outcome: Outcome) -> str:
    sentences = [
        f"The method to deploy is {_described(outcome.winner)}.",
        _why_it_won(outcome),
        _test_results(outcome),
        _against_runner_up(outcome),
        _caveat(outcome.winner),
        _for_one_class(outcome),
    ]
    return " ".join(filter(None, sentences))


def _why_it_won(outcome: Outcome) -> str:
    winner, *others = outcome.deployable
    if outcome.one_class_sites:  # training alone was ruled out, whatever it scored
        others = [run for run in others if run.cell.varied["scope"] != "alone"]
    best = validation_score(winner) or 0
    tied = sum(math.isclose(validation_score(run) or 0, best, abs_tol=1e-9) for run in others)
    if not tied:
        among = " of the federated methods" if outcome.one_class_sites else ""
        return f"It did best{among} on validation images."
    return f"It tied with {tied} {plural('other', tied)} on validation images, and is the simplest."


def _test_results(outcome: Outcome) -> str:
    results = outcome.results(outcome.winner)
    assert results
    score = with_interval(outcome.score(outcome.winner))
    text = f"Its {outcome.metric.words} on the test images is {score}"
    if is_noised(results.overall):
        headline = outcome.task.headline
        estimate = with_interval(headline.estimate(results.overall))
        return f"{text}, and its {headline.words} is {estimate}, both by noised counts."
    others = [
        state for site, state in results.clients.items() if site not in outcome.one_class_sites
    ]
    if outcome.one_class_sites and outcome.winner.plan.has_personal_models and others:
        # There, a model of the site's own is always right.
        left_out = listing(outcome.one_class_sites)
        return f"{text}. Apart from {left_out}, {_sensitivities(pooled(others), results.classes)}."
    return f"{text}, and {_sensitivities(results.overall, results.classes)}."


def _sensitivities(overall: MetricState, classes: Sequence[str]) -> str:
    """Give each class's sensitivity, or with many classes the share of correct answers."""
    hits, counts = overall.outcomes[:, 0], overall.counts
    if len(classes) > _MAX_CLASSES_IN_WORDS:
        text = overall.classification.describe_hits(hits.sum(), counts.sum())
        return f"{text} ({hits.sum() / max(1, counts.sum()):.1%})"
    by_class = [
        f"{hit / count:.1%} ({hit:,} of {count:,}) for “{name}”"
        for hit, count, name in zip(hits, counts, classes, strict=True)
        if count
    ]
    return f"its sensitivity is {' and '.join(by_class)}"


def _against_runner_up(outcome: Outcome) -> str:
    gap = outcome.over_runner_up
    if not gap:
        return ""
    verdict = {
        1: "It beats the runner-up",
        0: "These data cannot tell it from the runner-up",
        -1: "On the test images, though, it does worse than the runner-up",
    }[direction(gap)]
    return f"{verdict} ({_described(outcome.deployable[1])}): {with_interval(gap, '+')}."


def _caveat(winner: Run) -> str:
    assert winner.results
    never = winner.results.overall.never_predicted()
    count = 0 if is_noised(winner.results.overall) else never.sum()
    if count:
        return f"It is not ready, though: it never predicts {count} of the {len(never)} classes."
    return "Read the warnings first." if winner.summary["warnings"] else ""


def _for_one_class(outcome: Outcome) -> str:
    if not outcome.one_class_sites:
        return ""
    text = (
        f"The training images of {listing(outcome.one_class_sites)} are all of one class, and a "
        "model of its own would give that answer for every image."
    )
    if outcome.best_shared and outcome.best_shared is not outcome.winner:
        return f"{text} There, deploy the shared model of {_described(outcome.best_shared)}."
    return f"{text} So it cannot train alone."


def _by_site(outcome: Outcome) -> str:
    gaps = outcome.over_alone_by_site
    openings = {
        1: "Federating helps",
        -1: "Federating harms",
        0: "These data cannot tell whether federating helps",
    }
    sentences = []
    for sign, opening in openings.items():
        sites = [site for site, gap in gaps.items() if direction(gap) == sign]
        if not sites:
            continue
        if len(gaps) <= _MAX_SITES_IN_WORDS:
            which = listing(f"{site} ({_gain(gaps[site])})" for site in sites)
        else:
            which = f"{len(sites)} of the {len(gaps)} sites ({listing(sites, most=3)})"
        sentences.append(f"{opening} {which}.")
    return " ".join(sentences)


def _gain(gap: Estimate | None) -> str:
    if gap is None:
        return "too few test images of each class"
    return f"{gap.value:+z.1f} points, {gap.low:+z.1f} to {gap.high:+z.1f}"


def _uncertainty(outcome: Outcome) -> str:
    """Say what the intervals rest on, and what they do not cover."""
    results = outcome.results(outcome.winner)
    assert results
    unseen = "None was used to train or to choose the model."
    if is_noised(results.overall):
        return (
            f"The ranges are 95% intervals from about {results.overall.images:,} test "
            f"{outcome.winner.plan.privacy_unit}s. {unseen} The ranges include the privacy noise, "
            "which also affected the choice. Each candidate was trained once."
        )
    sentences = [
        f"The ranges are 95% intervals from {_test_images(results.overall, outcome.winner)}.",
        unseen,
        "Each candidate was trained once, and another seed or a new site may differ by more.",
    ]
    if outcome.metric is AUC:
        sentences.append("The AUC compares images within each site, unlike a run's overall AUC.")
        one_class = [
            site for site, state in results.clients.items() if not state.classes_with_auc()
        ]
        if one_class:
            sentences.append(
                f"The AUC says nothing of {listing(one_class, most=4)}, whose test images are all "
                "of one class."
            )
    return " ".join(sentences)


def _test_images(overall: MetricState, run: Run) -> str:
    text = f"{overall.images:,} test images"
    if overall.patient_size <= 1:
        return text
    if isinstance(overall, Predictions) and run.plan.patients is not None:
        patients = len(np.unique(overall.patients))
        return f"{text} of {patients:,} {plural('patient', patients)}"
    return f"{text}, with each patient's counted together"
