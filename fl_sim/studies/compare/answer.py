"""The reasons for a comparison's recommendation, in sentences that a clinician can read."""

import numpy as np

from fl_sim.metrics.auc import AUC
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.noised import is_noised
from fl_sim.metrics.state import MetricState, Predictions, pooled
from fl_sim.protocol.plan import Plan
from fl_sim.reports.score_tables import with_interval
from fl_sim.studies.compare.leakage import describe_leaks
from fl_sim.studies.compare.outcome import Outcome
from fl_sim.studies.compare.recommendation import NEGLIGIBLE, direction
from fl_sim.studies.compare.selection import Candidate
from fl_sim.utils.errors import listing, plural, with_article

_SCOPES = {
    "federated": "federated",
    "alone": "trained by each site alone",
    "pooled": "trained on the pooled images",
}
_MAX_SITES_IN_WORDS = 6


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
    if (
        outcome.winner.first.results
        and outcome.leaks.indices
        and not outcome.results(outcome.winners)
    ):
        return [f"These data cannot tell whether anything was learned. All {leaks}"]
    if outcome.learned:
        paragraphs = [
            _against_alone(outcome),
            _against_pooling(outcome),
            _the_winner(outcome),
            _by_site(outcome),
            _cost_of_privacy(outcome),
            _limits(outcome),
        ]
    else:
        paragraphs = _nothing_learned(outcome)
    if leaks:
        paragraphs.append(leaks)
    return list(filter(None, paragraphs))


def _described(candidate: Candidate) -> str:
    return f"{candidate.method}, {_SCOPES[candidate.scope]}"


def _nothing_learned(outcome: Outcome) -> list[str]:
    refusal = "Do not deploy any of these models."
    results = outcome.results(outcome.winners)
    if not results:
        return [
            "No intervals can be given, since the sites sent no tables of counts: their policies "
            "withhold them, or the classes are too many. The candidates' own reports have scores.",
            "Do not deploy any of these models on this evidence alone.",
        ]
    comparison = outcome.comparison
    metric = comparison.metric
    score = outcome.score(outcome.winners, metric)
    has_score = f"has {with_article(metric.words)} of {with_interval(score)}"
    chance = comparison.chance(metric, results.overall)
    if is_noised(results.overall):
        return [
            "The noised scores cannot show that anything was learned. The candidate that did best "
            f"on validation {has_score}, and it would have to be clearly above {chance:.0f}.",
            "Do not deploy any of these models on this evidence alone. Each site can see its own "
            "exact scores, with `fl-sim report KIT --run ID`.",
        ]
    if not score:
        return [
            f"These data cannot tell whether anything was learned: {comparison.why_unscored}.",
            refusal,
        ]
    on_pool = outcome.pooled
    if outcome.beats_chance(on_pool):
        cause = (
            f"The pooled images do give {with_article(metric.words)} of "
            f"{with_interval(outcome.score(on_pool, metric))}, so more rounds or another method "
            "may help."
        )
    else:
        cause = (
            "The labels may not follow from the images, the images may be too few, or training "
            "may have been too short."
        )
    return [
        "Nothing was learned that these data can show. The candidate that did best on validation "
        f"images {has_score} on the test images, and {comparison.without_skill} gives "
        f"{chance:.0f}.",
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
    if outcome.plans[0].settings.federation:
        return "Pooling was not tried, since no image may leave a real site."
    gap = outcome.over_pooled
    if not gap:
        return "These data cannot tell how far federating is from pooling all the images."
    if max(-gap.low, gap.high) < NEGLIGIBLE:
        opening = "Federating equals pooling all the images, to within a point."
    else:
        opening = {
            1: "Federating does better than pooling all the images.",
            0: "These data cannot tell federating from pooling all the images: it is at most "
            f"{-gap.low:z.1f} points behind.",
            -1: f"Federating is {-gap.value:.1f} points behind pooling all the images.",
        }[direction(gap)]
    return f"{opening} {_figures(outcome, 'pooled', gap)}"


def _cost_of_privacy(outcome: Outcome) -> str:
    settings = outcome.winner.first.plan.settings
    if not settings.epsilon:
        return ""
    if settings.federation:
        return "What privacy costs was not measured, since that would take runs without noise."
    gap = outcome.over_no_noise
    if not gap:
        return "These data cannot tell what privacy costs."
    ours, theirs = outcome.score(outcome.federated), outcome.score(outcome.federated_without_noise)
    assert ours and theirs
    return (
        f"Privacy at ε = {settings.epsilon:g} changes the federated {outcome.metric.words} by "
        f"{with_interval(gap, '+')}: it is {ours.value:.1f}, and {theirs.value:.1f} without noise. "
        "Each site alone is taken without noise, since it sends no weights."
    )


def _figures(outcome: Outcome, scope: str, gap: Estimate) -> str:
    ours = outcome.score(outcome.federated)
    theirs = outcome.score(outcome.alone if scope == "alone" else outcome.pooled)
    assert ours and theirs
    return (
        f"The {outcome.metric.words} is {ours.value:.1f} federated and "
        f"{theirs.value:.1f} {scope}, a difference of {with_interval(gap, '+')}."
    )


def _the_winner(outcome: Outcome) -> str:
    sentences = [
        f"Validation chose {_described(outcome.winner)}.",
        _why_it_won(outcome),
        _test_results(outcome),
        _caveat(outcome),
        _for_one_class(outcome),
    ]
    return " ".join(filter(None, sentences))


def _why_it_won(outcome: Outcome) -> str:
    among = " federated" if outcome.one_class_sites else ""
    if not outcome.errors:
        return f"No{among} candidate did better on validation images."
    text = f"It is the simplest{among} candidate within one standard error of the best."
    others = [run for run in outcome.winners if run not in outcome.winner.runs]
    if others:
        text += (
            f" On their own validation images, {len(others)} of the {outcome.folds} folds chose "
            "another, and the figures here are of each fold's choice."
        )
    return text


def _test_results(outcome: Outcome) -> str:
    results = outcome.results(outcome.winners)
    assert results
    score = with_interval(outcome.score(outcome.winners))
    text = f"Its {outcome.metric.words} on the test images is {score}"
    if is_noised(results.overall):
        headline = outcome.task.headline
        if headline is outcome.metric:
            return f"{text}, by noised counts."
        estimate = with_interval(headline.estimate(results.overall))
        return f"{text}, and its {headline.words} is {estimate}, both by noised counts."
    if outcome.positive:
        sensitivity, specificity, _ = (
            with_interval(outcome.score(outcome.winners, one)) for one in outcome.positive.metrics
        )
        return (
            f"{text}. For {outcome.positive.words}, its sensitivity is {sensitivity} and its "
            f"specificity {specificity}."
        )
    describe = outcome.comparison.describe
    others = [
        state for site, state in results.clients.items() if site not in outcome.one_class_sites
    ]
    if outcome.one_class_sites and outcome.winner.first.plan.has_personal_models and others:
        # There, a model of the site's own is always right.
        left_out = listing(outcome.one_class_sites)
        return f"{text}. Apart from {left_out}, {describe(pooled(others), results.classes)}."
    return f"{text}, and {describe(results.overall, results.classes)}."


def _caveat(outcome: Outcome) -> str:
    results = outcome.results(outcome.winners)
    assert results
    never = outcome.comparison.never_predicted(results.overall)
    return f"It is not ready, though: it never predicts {never}." if never else ""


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
        return "too few test patients of each class"
    return f"{gap.value:+z.1f} points, {gap.low:+z.1f} to {gap.high:+z.1f}"


def how_sure(outcome: Outcome) -> str:
    """Say what the intervals rest on."""
    results = outcome.results(outcome.winners)
    if not results:
        return ""
    plan = outcome.plans[0]
    if is_noised(results.overall):
        return (
            f"The ranges are 95% intervals from about {results.overall.images:,} test "
            f"{plan.privacy_unit}s, and include the privacy noise, which also affected the choice."
        )
    text = f"The ranges are 95% intervals from {_test_images(results.overall, plan)}"
    if outcome.folds > 1:
        return (
            f"{text}, each tested once in {outcome.folds} folds by a model that had not seen it. "
            "The folds replace any split that the data prescribes."
        )
    return f"{text}. None was used to train or to choose the model."


def _limits(outcome: Outcome) -> str:
    """Say what the intervals do not cover."""
    results = outcome.results(outcome.winners)
    assert results
    each = "once" if outcome.folds == 1 else "once in each fold"
    sentences = [f"Each candidate was trained {each}, and another seed may differ by more."]
    if outcome.metric.name == AUC.name and not is_noised(results.overall):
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


def _test_images(overall: MetricState, plan: Plan) -> str:
    text = f"{overall.images:,} test {plan.job.examples}s"
    if overall.patient_size <= 1:
        return text
    if not isinstance(overall, Predictions):
        return f"{text}, with each patient's counted together"
    if plan.patients is None:
        return f"{text}, with copies counted as one"
    patients = len(np.unique(overall.patients))
    return f"{text} of {patients:,} {plural('patient', patients)}"
