"""Each row of a sweep against its baseline, image by image."""

from collections.abc import Collection

import numpy as np
from scipy.special import stdtrit

from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.metrics.differences import difference
from fl_sim.metrics.state import EvaluationResults, MetricState
from fl_sim.reports.score_tables import SCORE_NAMES, with_interval
from fl_sim.reports.table_formats import Table
from fl_sim.studies.sweep.results import Results, Row, Run

_MOST_ROWS = 40


def on_the_same_images(
    ours: EvaluationResults, theirs: EvaluationResults, apart_from: Collection[str] = ()
) -> tuple[list[MetricState], list[MetricState]]:
    both = [name for name in ours.clients if name in theirs.clients and name not in apart_from]
    return [ours.clients[name] for name in both], [theirs.clients[name] for name in both]


def paired_tables(results: Results) -> list[Table]:
    rows = [cells for row in results.rows[:_MOST_ROWS] if (cells := _cells(results, row))]
    runs = [run for row in results.rows for run in row.runs.values()]
    how = (
        "Real sites send only sums, which cannot be paired, so these 95% intervals are wider than "
        "a paired bootstrap's."
        if any(run.plan.settings.federation for run in runs)
        else "The 95% intervals are from a paired bootstrap over patients, or over images where "
        "the data has no group column."
    )
    what = (
        "Over all of a seed's test images, or those of the domain left out, so a large client "
        "weighs more than in a mean over clients. The AUC compares images within a client. Each "
        "figure is the mean over the seeds, and its interval also covers how far they differ."
    )
    header = ["Method", "Seeds", *SCORE_NAMES.values()]
    return [Table(f"Points over {results.baseline}", header, rows, [how, what])] * bool(rows)


def _cells(results: Results, row: Row) -> list[str]:
    pairs = results.pairs(row, results.baseline)
    seeds = [sides for run, other in pairs if (sides := _sides(run, other))]
    if not seeds:
        return []
    metrics = seeds[0][0][0].task.reported_metrics
    gaps = [_over_seeds([difference(metric, *sides) for sides in seeds]) for metric in metrics]
    return [row.label, str(len(seeds)), *(with_interval(gap, "+") for gap in gaps)]


def _over_seeds(gaps: list[Estimate | None]) -> Estimate | None:
    """Seeds share their images, so their mean is taken to be no surer than one of them."""
    if not all(gaps):
        return None
    value, low, high = np.mean(np.array(gaps), axis=0).tolist()
    if len(gaps) > 1:
        values = np.array(gaps)[:, 0]
        reach = stdtrit(len(gaps) - 1, 0.975) * values.std(ddof=1) / np.sqrt(len(gaps))
        low, high = min(low, value - reach), max(high, value + reach)
    return Estimate(value, max(low, -100), min(high, 100))


def _sides(run: Run, other: Run) -> tuple[list[MetricState], list[MetricState]] | None:
    ours, theirs = run.results, other.results
    if not (ours and theirs and run.has_split_of(other) and ours.classes == theirs.classes):
        return None
    if ours.target and theirs.target:
        same = len({one.plan.fingerprints["images of the server"] for one in (run, other)}) == 1
        return ([ours.target], [theirs.target]) if same else None
    sides = on_the_same_images(ours, theirs)
    return sides if sides[0] and not run.plan.settings.target else None
