"""Putting the folds of a cross-validation together."""

from collections.abc import Sequence
from dataclasses import replace

from fl_sim.metrics.breakdown import Breakdown, Group
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.differences import difference
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.results import EvaluationResults, SiteDetails
from fl_sim.metrics.state import MetricState, pooled

_WIDENING = 1.15
"""One fold's test patients train the others' models, so the folds' errors are correlated."""


def widened(estimate: Estimate, folds: int, bounds: tuple[float, float]) -> Estimate:
    """Widen an interval that took the folds to be independent."""
    if folds == 1:
        return estimate
    value, low, high = estimate
    low, high = value - _WIDENING * (value - low), value + _WIDENING * (high - value)
    return Estimate(value, max(bounds[0], low), min(bounds[1], high))


def score_over_folds(metric: Metric, strata: Sequence[MetricState], folds: int) -> Estimate | None:
    """Estimate a score from each site's results in each fold. An AUC stays within those."""
    estimate = metric.estimate(*strata) if strata else None
    return widened(estimate, folds, metric.bounds) if estimate else None


def gap_over_folds(
    metric: Metric, ours: Sequence[MetricState], theirs: Sequence[MetricState], folds: int
) -> Estimate | None:
    gap = difference(metric, ours, theirs) if ours else None
    span = metric.bounds[1] - metric.bounds[0]
    return widened(gap, folds, (-span, span)) if gap else None


def joined(by_fold: Sequence[EvaluationResults]) -> EvaluationResults:
    """Join the folds' test results. They have no one model, and so no validation images."""
    if len(by_fold) == 1:
        return by_fold[0]
    sites = dict.fromkeys(site for results in by_fold for site in results.clients)
    clients = {
        site: pooled([results.clients[site] for results in by_fold if site in results.clients])
        for site in sites
    }
    return replace(
        by_fold[0],
        overall=pooled(list(clients.values())),
        clients=clients,
        validation=None,
        own_validation={},
        sites=_joined_details([results.sites for results in by_fold]),
    )


def _joined_details(by_fold: Sequence[SiteDetails]) -> SiteDetails:
    totals = [details.total for details in by_fold if details.total]
    if not totals:
        return SiteDetails()
    patients = [total.by_patient for total in totals if total.by_patient]
    columns = dict.fromkeys(column for total in totals for column in total.subgroups)
    total = Breakdown(
        Group.summed([total.everyone for total in totals]),
        Group.summed(patients) if len(patients) == len(totals) else None,
        {name: _summed([total.subgroups.get(name, {}) for total in totals]) for name in columns},
    )
    warnings = dict.fromkeys(text for details in by_fold for text in details.warnings)
    groups = _summed([details.groups for details in by_fold])
    return SiteDetails(groups=groups, total=total, warnings=tuple(warnings))


def _summed(by_fold: Sequence[dict[str, Group]]) -> dict[str, Group]:
    names = dict.fromkeys(name for groups in by_fold for name in groups)
    return {name: Group.summed([one[name] for one in by_fold if name in one]) for name in names}
