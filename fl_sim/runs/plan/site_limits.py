"""What the sites' privacy limits mean for a run, or for several, said before they start."""

import math

from fl_sim.metrics.noised_tables import table_names
from fl_sim.privacy import renyi
from fl_sim.privacy.statement import noised_figures_note
from fl_sim.protocol.plan import Plan
from fl_sim.settings.fields import Settings
from fl_sim.site.ledger import ROUNDING
from fl_sim.utils.errors import InputError, listing

_USELESS_NOISE = 10  # points of accuracy
_ROUGH_SIZES = 0.5  # of the training units


def with_remarks_on_limits(plan: Plan) -> Plan:
    notes = [noised_figures_note(plan), *_about_shares(plan), _about_patience(plan)]
    warnings = [_about_rough_sizes(plan)]
    if plan.settings.patience:
        warnings.append(about_noisy_choice(plan))
    return plan.model_copy(
        update={
            "notes": (*plan.notes, *filter(None, notes)),
            "warnings": (*plan.warnings, *filter(None, warnings)),
        }
    )


def _about_shares(plan: Plan) -> list[str]:
    sites: dict[tuple[float, float], list[str]] = {}
    for site, limit in plan.limits.items():
        if site in plan.job.sizes:  # a run that began without the limit keeps its split
            sites.setdefault((limit.test_fraction, limit.val_fraction), []).append(site)
    run = plan.settings.test_fraction, plan.settings.val_fraction
    is_named = run != (Settings().test_fraction, Settings().val_fraction)
    return [
        f"under a privacy limit a site owns its split, so {listing(names)} will use test-fraction "
        f"{test:g} and val-fraction {val:g}, and not the run's {run[0]:g} and {run[1]:g}."
        for (test, val), names in sites.items()
        if (test, val) != run and is_named
    ]


def _about_patience(plan: Plan) -> str:
    costs = [one.scores["val"][0] for one in plan.budgets.values() if "val" in one.scores]
    if not (plan.settings.patience and costs):
        return ""
    return (
        f"`patience` reads up to {costs[0].steps} validation scores, which share the run's epsilon "
        f"of {plan.settings.epsilon:g} on the validation patients. So {validation_noise(plan)}."
    )


def validation_noise(plan: Plan) -> str:
    return f"noise moves each validation accuracy by about {_points_of_noise(plan):.1f} points"


def about_noisy_choice(plan: Plan) -> str:
    if _points_of_noise(plan) < _USELESS_NOISE:
        return ""
    further = " and an AUC by more," if plan.settings.select_by == "auc" else ""
    return f"{validation_noise(plan)},{further} so a choice that is made on them is largely chance."


def _points_of_noise(plan: Plan) -> float:
    """Estimate the standard deviation that noise gives to the clients' mean accuracy, at most."""
    tables = len(table_names(plan.job, "val"))
    variances = [
        tables * (budget.scores["val"][0].noise / max(1, plan.split_sizes[name].n_val)) ** 2
        for name, budget in plan.budgets.items()
        if "val" in budget.scores
    ]
    clients = sum(held.n_val > 0 for held in plan.split_sizes.values())
    return 100 * math.sqrt(sum(variances)) / max(1, clients)


def _about_rough_sizes(plan: Plan) -> str:
    rough = [site for site, one in plan.job.sizes.items() if one.noise > _ROUGH_SIZES * one.train]
    if not rough:
        return ""
    return (
        f"the noise on the sizes of {listing(rough)} is over half their number of training units, "
        "so little can be learned from them at this epsilon."
    )


def require_room_for(runs: list[Plan], latest: Plan) -> list[str]:
    """Refuse runs that a site cannot afford together, and say where they will bring each site.

    `latest` was planned last, and so has the sites' newest figures. A site has checked each run by
    itself already.
    """
    lines = []
    for site, limit in latest.limits.items():
        budgets = [plan.budgets[site] for plan in runs if site in plan.budgets]
        costs = [{"train": one.mechanisms, **one.scores} for one in budgets]
        wanted = max(
            sum(renyi.divergence(one.get(split, ()), limit.order) for one in costs)
            for split in ("train", "val", "test")
        )
        total = limit.epsilon - limit.renyi_left + wanted
        if len(runs) > 1 and total > limit.epsilon + ROUNDING:
            raise InputError(
                f"these {len(runs)} runs would bring the site '{site}' to an epsilon of "
                f"{total:.3g}, and its policy allows {limit.epsilon:g}. Lower `epsilon`, or run "
                "fewer."
            )
        if len(runs) > 1:
            lines.append(f"{site} to at most {total:.3g} of its {limit.epsilon:g}")
    return lines
