"""The text that tells a site's staff what privacy it has spent, and what no epsilon covers."""

from fl_sim.privacy.renyi import TOTAL_DELTA
from fl_sim.privacy.statement import EXACT_SCORES
from fl_sim.site.history import checked_ledger, past_runs, sent_entries
from fl_sim.site.privacy_ledger import Ledger
from fl_sim.site.split import SiteSplit, stored_split
from fl_sim.site.state import SiteState
from fl_sim.utils.errors import plural


def describe_spending(state: SiteState) -> list[str]:
    ledger = checked_ledger(state)
    policy = state.read_policy()
    split = stored_split(state)
    lines = [_total_spent(state, ledger, policy.epsilon, split)]
    if policy.epsilon:
        lines += _describe_limit(ledger, policy.epsilon, split)
    if policy.exact_scores:
        lines.append(EXACT_SCORES)
    if policy.epsilon or ledger.runs:
        lines += _describe_exact_scores(state)
    return lines


def _total_spent(
    state: SiteState, ledger: Ledger, limit: float | None, split: SiteSplit | None
) -> str:
    """Return the first line. Programs read it, so its form must not change."""
    epsilon, delta = ledger.spent(limit, split.id if split else "")
    line = f"privacy spent: epsilon {epsilon:.3g}"
    if limit:
        line += f" of {limit:g}"
    units = {account.unit for account in ledger.runs.values() if account.releases}
    if ledger.sizes and split:
        units.add(split.unit)
    if units:
        line += f", delta {delta:g}, for each {' or '.join(sorted(units))}"
    plain = sum(run.sent_without_noise for run in past_runs(state))
    if plain:
        line += f"; beside {plain} {plural('run', plain)} with no noise, and no guarantee"
    return line


def _describe_limit(ledger: Ledger, limit: float, split: SiteSplit | None) -> list[str]:
    left = ledger.epsilon_left(limit, split.id if split else "")
    held = sum(1 for account in ledger.runs.values() if account.reserved)
    lines = [f"one more run may ask an epsilon of about {left:g}"]
    if held:
        lines[0] += f", beside what is reserved for {held} unfinished {plural('run', held)}"
    if ledger.release_ids():
        lines.append(
            f"the limit holds at a total delta of {TOTAL_DELTA:g}; runs add up by a Rényi filter, "
            "and not plainly, so these figures need not sum to it"
        )
    if split:
        lines.append(
            f"split: {100 * split.test_fraction:g}% test and {100 * split.val_fraction:g}% "
            f"validation, by {split.unit}; public classes: {', '.join(split.classes)}"
        )
    return lines


def _describe_exact_scores(state: SiteState) -> list[str]:
    exact = [entry for entry in sent_entries(state) if entry.has_exact_scores]
    lines = []
    if any(not entry.release for entry in exact):  # those versions logged no version
        lines.append(
            "the scores and sizes sent under release 0.2.0 or earlier were exact, and no epsilon "
            "covers them"
        )
    runs = len({entry.run for entry in exact if entry.release})
    if runs:
        lines.append(f"{runs} {plural('run', runs)} sent exact scores, which no epsilon covers")
    return lines
