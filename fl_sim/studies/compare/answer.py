"""The answer, in sentences that a committee can read."""

import math

from fl_sim.metrics.accuracy import ACCURACY
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.noised import is_noised
from fl_sim.metrics.state import EvaluationResults
from fl_sim.reports.score_tables import with_interval
from fl_sim.studies.compare.leakage import about_leaks
from fl_sim.studies.compare.outcome import Outcome
from fl_sim.studies.compare.selection import validation_score
from fl_sim.studies.sweep.results import Run
from fl_sim.utils.errors import listing, plural

SCORE_WORDS = {"auc": "AUC", "accuracy": "accuracy", "balanced_accuracy": "balanced accuracy"}
_SCOPES = {
    "federated": "federated",
    "alone": "trained by each site alone",
    "pooled": "trained on the pooled images",
}
_MOST_SITES_IN_WORDS = 6
_MOST_CLASSES_IN_WORDS = 3
_NEGLIGIBLE = 1  # point


def answer(outcome: Outcome) -> list[str]:
    leaks = about_leaks(outcome.leaks)
    if outcome.winner.results and outcome.leaks.indices and not outcome.results(outcome.winner):
        return [f"These data cannot tell whether anything was learned. All {leaks}"]
    if not outcome.learned:
        return list(filter(None, [*_nothing_learned(outcome), leaks]))
    sentences = [
        _against_alone(outcome),
        _against_pooling(outcome),
        _what_to_deploy(outcome) + _for_one_class(outcome),
        _by_site(outcome),
        _how_sure(outcome),
    ]
    return [*sentences, leaks] if leaks else sentences


def direction(gap: Estimate | None) -> int:
    """0 if the data cannot tell."""
    return 0 if gap is None else (gap.low > 0) - (gap.high < 0)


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
    if is_noised(outcome.winner.results.overall):
        area = outcome.score(outcome.winner, "auc")
        return [
            "The noised scores cannot show that anything was learned. The candidate that did best "
            f"on validation has an AUC of {with_interval(area)}, and guessing gives 50.",
            "Do not deploy any of these models on this evidence alone. Each site can see its own "
            "exact scores, with `fl-sim report KIT --run ID`.",
        ]
    if not (area := outcome.score(outcome.winner, "auc")):
        return [
            "These data cannot tell whether anything was learned: no site has results on test "
            "images of two classes, and knowing a site's one class takes no image.",
            refusal,
        ]
    if outcome.beats_chance(pooled := outcome.best("pooled")):
        cause = (
            f"The pooled images do give an AUC of {with_interval(outcome.score(pooled, 'auc'))}, "
            "so more rounds or another method may help."
        )
    else:
        cause = (
            "The labels may not follow from the images, the images may be too few, or training "
            "may have been too short."
        )
    return [
        "Nothing was learned that these data can show. The candidate that did best on validation "
        f"images has an AUC of {with_interval(area)} on the test images, and guessing gives 50.",
        f"{refusal} {cause}",
    ]


def _against_alone(outcome: Outcome) -> str:
    if not (gap := outcome.over_alone):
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
    if not (gap := outcome.over_pooled):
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
    ours, theirs = (outcome.score(outcome.best(one)) for one in ("federated", scope))
    assert ours and theirs
    return (
        f"The {SCORE_WORDS[outcome.score_name]} is {ours.value:.1f} federated and "
        f"{theirs.value:.1f} {scope}, a difference of {with_interval(gap, '+')}."
    )


def _what_to_deploy(outcome: Outcome) -> str:
    winner, *others = outcome.deployable
    best = validation_score(winner) or 0
    tied = sum(math.isclose(validation_score(run) or 0, best, abs_tol=1e-9) for run in others)
    why = (
        f"It tied with {tied} {plural('other', tied)} on validation images, and is the simplest"
        if tied
        else "It did best on validation images"
    )
    text = (
        f"The method to deploy is {_described(winner)}. {why}. Its "
        f"{SCORE_WORDS[outcome.score_name]} on the test images is "
        f"{with_interval(outcome.score(winner))}, and {_found(outcome.results(winner))}."
    )
    if not (gap := outcome.over_runner_up):
        return text + _reservation(winner)
    verdict = {
        1: "It beats the runner-up",
        0: "These data cannot tell it from the runner-up",
        -1: "On the test images, though, it does worse than the runner-up",
    }[direction(gap)]
    text += f" {verdict} ({_described(outcome.deployable[1])}): {with_interval(gap, '+')}."
    return text + _reservation(winner)


def _for_one_class(outcome: Outcome) -> str:
    if not outcome.one_class_sites:
        return ""
    text = (
        f" The training images of {listing(outcome.one_class_sites)} are all of one class, and a "
        "model of its own would give that answer for every image."
    )
    if outcome.best_shared and outcome.best_shared is not outcome.winner:
        return f"{text} There, deploy the shared model of {_described(outcome.best_shared)}."
    return f"{text} So it cannot train alone."


def _found(found: EvaluationResults | None) -> str:
    assert found
    overall, classes = found.overall, found.classes
    if is_noised(overall):
        return f"its accuracy is {with_interval(ACCURACY.estimate(overall))}, both by noised counts"
    hits = overall.outcomes[:, 0]
    if len(classes) > _MOST_CLASSES_IN_WORDS:
        return overall.classification.describe_hits(hits.sum(), overall.counts.sum())
    counts = zip(hits, overall.counts, classes, strict=True)
    return "it finds " + " and ".join(f"{hit} of {n} “{name}”" for hit, n, name in counts if n)


def _reservation(winner: Run) -> str:
    assert winner.results
    never = winner.results.overall.never_predicted()
    count = 0 if is_noised(winner.results.overall) else never.sum()
    if count:
        return f" It is not ready, though: it never predicts {count} of the {len(never)} classes."
    return " Read the warnings first." if winner.summary["warnings"] else ""


def _by_site(outcome: Outcome) -> str:
    gaps, sentences = outcome.over_alone_by_site, []
    for way, words in (
        (1, "Federating helps {}."),
        (-1, "Federating harms {}."),
        (0, "These data cannot tell whether federating helps {}."),
    ):
        if sites := [site for site, gap in gaps.items() if direction(gap) == way]:
            if len(gaps) <= _MOST_SITES_IN_WORDS:
                which = listing(f"{site} ({_gain(gaps[site])})" for site in sites)
            else:
                which = f"{len(sites)} of the {len(gaps)} sites ({listing(sites, most=3)})"
            sentences.append(words.format(which))
    return " ".join(sentences)


def _gain(gap: Estimate | None) -> str:
    if gap is None:
        return "too few test images of each class"
    return f"{gap.value:+z.1f} points, {gap.low:+z.1f} to {gap.high:+z.1f}"


def _how_sure(outcome: Outcome) -> str:
    found = outcome.results(outcome.winner)
    assert found
    if is_noised(found.overall):
        return (
            f"The ranges are 95% intervals from about {found.overall.images:,} test "
            f"{outcome.winner.plan.privacy_unit}s, which no choice has seen. They include the "
            "privacy noise, which also affected the choice. Each candidate was trained once."
        )
    unranked = [site for site, one in found.clients.items() if not one.rankable()]
    grouped = found.overall.patient_size > 1
    return (
        f"The ranges are 95% intervals from {found.overall.images:,} test images, "
        + "counting each patient's together, " * grouped
        + "which no choice has seen. Each candidate was trained once, and another seed or a new "
        "site may differ by more."
        + " The AUC compares images within each site, unlike a run's overall AUC."
        * (outcome.score_name == "auc")
        + (
            f" The AUC says nothing of {listing(unranked, most=4)}, whose test images are all of "
            "one class."
            if unranked and outcome.score_name == "auc"
            else ""
        )
    )
