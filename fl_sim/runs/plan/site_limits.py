"""Preflight checks of one run, or of several, against the sites' privacy limits."""

import math

from fl_sim.privacy import renyi
from fl_sim.privacy.statement import noised_figures_note
from fl_sim.protocol.plan import Plan
from fl_sim.settings.fields import Settings
from fl_sim.site.privacy_ledger import ROUNDING
from fl_sim.tasks.registry import noised_table_names, task_for
from fl_sim.utils.errors import InputError, listing

_MAX_SCORE_NOISE = 10  # percentage points
_MAX_SIZE_NOISE = 0.5  # as a share of the training units


def with_limit_warnings(plan: Plan) -> Plan:
    """Add the notes and warnings that follow from the sites' privacy limits."""
    notes = [noised_figures_note(plan), *_split_notes(plan), _patience_note(plan)]
    warnings = [_noisy_sizes_warning(plan)]
    if plan.settings.patience:
        warnings.append(noisy_choice_warning(plan))
    return plan.model_copy(
        update={
            "notes": (*plan.notes, *filter(None, notes)),
            "warnings": (*plan.warnings, *filter(None, warnings)),
        }
    )


def _split_notes(plan: Plan) -> list[str]:
    """Name the sites whose own split overrides the fractions that the user set."""
    requested = plan.settings.test_fraction, plan.settings.val_fraction
    if requested == (Settings().test_fraction, Settings().val_fraction):
        return []
    sites: dict[tuple[float, float], list[str]] = {}
    for site, limit in plan.limits.items():
        if site in plan.job.sizes:  # a run that began without the limit keeps its split
            sites.setdefault((limit.test_fraction, limit.val_fraction), []).append(site)
    return [
        f"under a privacy limit a site owns its split, so {listing(names)} will use test-fraction "
        f"{test:g} and val-fraction {val:g}, and not the run's {requested[0]:g} and "
        f"{requested[1]:g}."
        for (test, val), names in sites.items()
        if (test, val) != requested
    ]


def _patience_note(plan: Plan) -> str:
    costs = [one.scores["val"][0] for one in plan.budgets.values() if "val" in one.scores]
    if not (plan.settings.patience and costs):
        return ""
    return (
        f"`patience` reads up to {costs[0].steps} validation scores, which share the run's epsilon "
        f"of {plan.settings.epsilon:g} on the validation patients. So {validation_noise(plan)}."
    )


def validation_noise(plan: Plan) -> str:
    metric = task_for(plan.settings).headline
    return (
        f"noise moves each validation {metric.words} by about {_points_of_noise(plan):.1f} points"
    )


def noisy_choice_warning(plan: Plan) -> str:
    """Warn if the validation scores are too noisy to choose by, or else return ""."""
    if _points_of_noise(plan) < _MAX_SCORE_NOISE:
        return ""
    further = " and an AUC by more," if plan.settings.select_by == "auc" else ""
    return f"{validation_noise(plan)},{further} so a choice that is made on them is largely chance."


def _points_of_noise(plan: Plan) -> float:
    """Estimate the standard deviation that noise gives to the clients' mean score, at most."""
    tables = len(noised_table_names(plan.job, "val"))
    variances = [
        tables * (budget.scores["val"][0].noise / max(1, plan.split_sizes[name].n_val)) ** 2
        for name, budget in plan.budgets.items()
        if "val" in budget.scores
    ]
    clients = sum(sizes.n_val > 0 for sizes in plan.split_sizes.values())
    return 100 * math.sqrt(sum(variances)) / max(1, clients)


def _noisy_sizes_warning(plan: Plan) -> str:
    noisy = [
        site
        for site, sizes in plan.job.sizes.items()
        if sizes.noise > _MAX_SIZE_NOISE * sizes.train
    ]
    if not noisy:
        return ""
    return (
        f"the noise on the sizes of {listing(noisy)} is over half their number of training units, "
        "so little can be learned from them at this epsilon."
    )


def require_room_for(runs: list[Plan], latest: Plan) -> list[str]:
    """Refuse runs that a site cannot afford together, and say where they will bring each site.

    `latest` was planned last, and so has the sites' newest figures. A site has checked each run by
    itself already.
    """
    if len(runs) < 2:
        return []
    lines = []
    for site, limit in latest.limits.items():
        budgets = [plan.budgets[site] for plan in runs if site in plan.budgets]
        costs = [{"train": budget.mechanisms, **budget.scores} for budget in budgets]
        needed = max(
            sum(renyi.divergence(cost.get(split, ()), limit.order) for cost in costs)
            for split in ("train", "val", "test")
        )
        total = limit.epsilon - limit.renyi_left + needed
        if total > limit.epsilon + ROUNDING:
            raise InputError(
                f"these {len(runs)} runs would bring the site '{site}' to an epsilon of "
                f"{total:.3g}, and its policy allows {limit.epsilon:g}. Lower `epsilon`, or run "
                "fewer."
            )
        lines.append(f"{site} to at most {total:.3g} of its {limit.epsilon:g}")
    return lines
