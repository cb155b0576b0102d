"""What a comparison recommends, in a sentence or two that a committee can act on."""

import math
from typing import Literal

from fl_sim.metrics.confidence_intervals import Estimate, Z
from fl_sim.metrics.state import count_patients
from fl_sim.reports.score_tables import with_interval
from fl_sim.studies.compare.files import FEDERATED, WINNER
from fl_sim.studies.compare.outcome import Outcome
from fl_sim.utils.errors import listing

Decision = Literal["federate", "do not federate", "collect more", "do not deploy"]

NEGLIGIBLE = 1  # percentage point
_SMALLEST_GAIN_SOUGHT = 2  # percentage points
_POWER_Z = 0.84  # for a power of 80%
_ADVISED_FOLDS = 5


def direction(gap: Estimate | None) -> int:
    """Return 1 if a difference is surely positive, -1 if surely negative, and otherwise 0."""
    if gap and gap.low > 0:
        return 1
    if gap and gap.high < 0:
        return -1
    return 0


def decide(gain: Estimate | None) -> Decision:
    """Decide from the gain of federating over training alone."""
    if direction(gain) > 0:
        return "federate"
    return "do not federate" if gain and gain.high < NEGLIGIBLE else "collect more"


def decision_of(outcome: Outcome) -> Decision:
    return decide(outcome.over_alone) if outcome.learned else "do not deploy"


def tested_needed(gain: Estimate, tested: float) -> tuple[float, float]:
    """Return a gain worth showing, and the test patients that would show it four times in five."""
    sought = max(abs(gain.value), _SMALLEST_GAIN_SOUGHT)
    standard_error = (gain.high - gain.low) / (2 * Z)
    return sought, tested * ((Z + _POWER_Z) * standard_error / sought) ** 2


def recommendation(outcome: Outcome) -> str:
    decision, gain = decision_of(outcome), outcome.over_alone
    if decision == "do not deploy":
        return "Do not deploy any of these models: these data do not show that one has learned."
    words = outcome.metric.words
    if not gain:
        return (
            "Collect more: too few patients were tested, in all or of a class, to tell whether "
            f"federating helps.{_try_folds(outcome, '')}"
        )
    change = f"the {words} by {with_interval(gain, '+')} points over each site alone"
    if outcome.federated_without_noise:
        change += " without noise"
    if decision == "federate":
        best = outcome.best("federated")
        assert best
        text = f"Federate, with {best.method}: it raises {change}.{_harm(outcome)}"
        if best is outcome.winner:
            return text
        return f"{text} Its settings are in {FEDERATED}, and not in {WINNER}."
    if decision == "do not federate":
        text = (
            f"Do not federate for these sites' own patients: it changes {change}.{_harm(outcome)}"
        )
        if not outcome.federated_without_noise:
            return text
        return f"{text} {WINNER} is private: to train alone without noise, remove its `epsilon`."
    return (
        f"Collect more: federating changes {change}, so it may help or not.{_more(outcome, gain)}"
    )


def harmed_sites(outcome: Outcome) -> dict[str, Estimate]:
    by_site = outcome.over_alone_by_site.items()
    return {site: gap for site, gap in by_site if gap and direction(gap) < 0}


def _harm(outcome: Outcome) -> str:
    harmed = [f"{site} ({gap.value:+.1f})" for site, gap in harmed_sites(outcome).items()]
    return (
        f" It clearly harms {listing(harmed)}, where a model of its own does better."
        if harmed
        else ""
    )


def _more(outcome: Outcome, gain: Estimate) -> str:
    """Say how many more patients would settle the question."""
    results = outcome.results(outcome.federated)
    assert results
    plan = outcome.plans[0]
    tested = count_patients([results.overall])
    sizes = plan.split_sizes.values()
    share = sum(one.n_test for one in sizes) / sum(
        one.n_train + one.n_val + one.n_test for one in sizes
    )
    share = 1 if outcome.folds > 1 else share
    sought, needed = tested_needed(gain, tested)
    has_patients = plan.patients is not None or plan.settings.federation
    unit = "patients" if has_patients else f"{plan.job.examples}s"
    more = _rounded_up((needed - tested) / share)
    text = f"about {more:,} more {unit} would show a gain of {sought:.0f} points"
    return _try_folds(outcome, text) or f" {text[0].upper()}{text[1:]}."


def _try_folds(outcome: Outcome, otherwise: str) -> str:
    if outcome.folds > 1 or outcome.plans[0].limits:
        return ""
    advice = f" First test every patient, with --folds {_ADVISED_FOLDS}"
    return f"{advice}; on one split, {otherwise}." if otherwise else f"{advice}."


def _rounded_up(count: float) -> int:
    """Round up to two digits, and to tens at least."""
    step = max(10, 10 ** (math.floor(math.log10(max(count, 1))) - 1))
    return int(step * max(1, math.ceil(count / step)))
