"""What a site has spent, and what no epsilon covers, in sentences for its own people."""

from fl_sim.privacy.renyi import TOTAL_DELTA
from fl_sim.privacy.statement import EXACT_SCORES
from fl_sim.site.history import checked_ledger, past_runs, sent_entries
from fl_sim.site.split import stored_split
from fl_sim.site.state import SiteState
from fl_sim.utils.errors import plural


def describe_spending(state: SiteState) -> list[str]:
    """Programs read the first line, so its form stays."""
    ledger, policy, split = checked_ledger(state), state.read_policy(), stored_split(state)
    split_id = split.id if split else ""
    epsilon, delta = ledger.spent(policy.epsilon, split_id)
    first = f"privacy spent: epsilon {epsilon:.3g}"
    if policy.epsilon:
        first += f" of {policy.epsilon:g}"
    units = {one.unit for one in ledger.runs.values() if one.releases}
    if ledger.sizes and split:
        units.add(split.unit)
    if units:
        first += f", delta {delta:g}, for each {' or '.join(sorted(units))}"
    plain = sum(run.has_sent_plainly for run in past_runs(state))
    if plain:
        first += f"; beside {plain} {plural('run', plain)} with no noise, and no guarantee"
    lines = [first]
    if policy.epsilon:
        left = ledger.epsilon_left(policy.epsilon, split_id)
        held = sum(bool(one.reserved) for one in ledger.runs.values())
        lines.append(f"one more run may ask an epsilon of about {left:g}")
        if held:
            lines[-1] += f", beside what is reserved for {held} unfinished {plural('run', held)}"
    if policy.epsilon and ledger.release_ids():
        lines.append(
            f"the limit holds at a total delta of {TOTAL_DELTA:g}; runs add up by a Rényi filter, "
            "and not plainly, so these figures need not sum to it"
        )
    if policy.epsilon and split:
        lines.append(
            f"split: {100 * split.test_fraction:g}% test and {100 * split.val_fraction:g}% "
            f"validation, by {split.unit}; public classes: {', '.join(split.classes)}"
        )
    if policy.exact_scores:
        lines.append(EXACT_SCORES)
    if policy.epsilon or ledger.runs:
        lines += _about_exact_scores(state)
    return lines


def _about_exact_scores(state: SiteState) -> list[str]:
    exact = [entry for entry in sent_entries(state) if entry.has_exact_scores]
    lines = []
    if any(not entry.release for entry in exact):
        lines.append(
            "the scores and sizes sent under release 0.2.0 or earlier were exact, and no epsilon "
            "covers them"
        )
    runs = len({entry.run for entry in exact if entry.release})
    if runs:
        lines.append(f"{runs} {plural('run', runs)} sent exact scores, which no epsilon covers")
    return lines
