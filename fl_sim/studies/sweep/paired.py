"""Comparing each row of a sweep with its baseline, on the same images."""

from collections.abc import Collection

import numpy as np
from scipy.special import stdtrit

from fl_sim.metrics.auc import AUC
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.differences import difference
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.results import EvaluationResults
from fl_sim.metrics.state import MetricState
from fl_sim.reports.score_tables import digits_of, with_interval, with_unit
from fl_sim.reports.table_formats import Table
from fl_sim.studies.sweep.results import Row, Run, SweepResults

_MAX_ROWS = 40


PairedStates = tuple[list[MetricState], list[MetricState]]
"""Two models' results, site by site in the same order."""


def on_the_same_images(
    ours: EvaluationResults, theirs: EvaluationResults, apart_from: Collection[str] = ()
) -> PairedStates:
    """Return two runs' results on the clients that both scored."""
    both = [name for name in ours.clients if name in theirs.clients and name not in apart_from]
    return [ours.clients[name] for name in both], [theirs.clients[name] for name in both]


def paired_tables(results: SweepResults) -> list[Table]:
    """Tabulate each row's scores minus the baseline's, if any row can be compared with it."""
    rows = [_row_cells(results, row) for row in results.rows[:_MAX_ROWS]]
    rows = [cells for cells in rows if cells]
    if not rows:
        return []
    metrics = results.task.reported_metrics
    if all(metric.unit == "%" for metric in metrics):
        title = f"Points over {results.baseline}"
        header = ["AUC within clients" if metric is AUC else metric.title for metric in metrics]
    else:
        title = f"Each score minus that of {results.baseline}"
        header = [with_unit(metric.title, metric) for metric in metrics]
    return [Table(title, ["Method", "Seeds", *header], rows, _notes(results))]


def _notes(results: SweepResults) -> list[str]:
    if any(run.plan.settings.federation for run in results.chosen_runs):
        intervals = (
            "Real sites send only sums, which cannot be paired, so these 95% intervals are wider "
            "than a paired bootstrap's."
        )
    else:
        intervals = (
            "The 95% intervals are from a paired bootstrap over patients, or over images where "
            "the data has no group column."
        )
    figures = (
        "Over all of a seed's test images, or those of the domain left out, so a large client "
        "weighs more than in a mean over clients. "
    )
    if AUC in results.task.reported_metrics:
        figures += (
            "This AUC never ranks one client's images against another's, as the overall does. "
        )
    figures += (
        "Each figure is the mean over the seeds, and its interval also covers how far they differ."
    )
    return [intervals, figures]


def _row_cells(results: SweepResults, row: Row) -> list[str]:
    paired = [_paired_states(run, other) for run, other in results.pairs(row, results.baseline)]
    by_seed = [states for states in paired if states]
    if not by_seed:
        return []
    cells = [row.label, str(len(by_seed))]
    for metric in results.task.reported_metrics:
        gap = _mean_over_seeds(metric, [difference(metric, *states) for states in by_seed])
        cells.append(with_interval(gap, "+", digits_of(metric)))
    return cells


def _mean_over_seeds(metric: Metric, gaps: list[Estimate | None]) -> Estimate | None:
    """Average the seeds' differences. They share their images, so the interval does not narrow."""
    if not all(gaps):
        return None
    value, low, high = np.mean(np.array(gaps), axis=0).tolist()
    if len(gaps) > 1:
        values = np.array(gaps)[:, 0]
        margin = stdtrit(len(gaps) - 1, 0.975) * values.std(ddof=1) / np.sqrt(len(gaps))
        low = min(low, value - margin)
        high = max(high, value + margin)
    span = metric.bounds[1] - metric.bounds[0]
    return Estimate(value, max(low, -span), min(high, span))


def _paired_states(run: Run, other: Run) -> PairedStates | None:
    """Pair two runs on their target if they have one, and else on their clients' images."""
    ours, theirs = run.results, other.results
    if not (ours and theirs and run.has_split_of(other) and ours.classes == theirs.classes):
        return None
    if ours.target and theirs.target:
        key = "images of the server"
        if run.plan.fingerprints[key] != other.plan.fingerprints[key]:
            return None
        return [ours.target], [theirs.target]
    states = on_the_same_images(ours, theirs)
    return states if states[0] and not run.plan.settings.target else None
