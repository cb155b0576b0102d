"""A sweep's main table, as papers print it: methods down, settings across."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtr

from fl_sim.metrics.metric import Metric
from fl_sim.reports.score_tables import with_unit
from fl_sim.reports.table_formats import Bold, Table
from fl_sim.studies.sweep.results import Row, Run, SweepResults, coverage_of
from fl_sim.studies.sweep.rows import sample_std
from fl_sim.utils.errors import plural

_LEVEL = 0.05
_MARK = "†"

Place = tuple[str, str]
"""A line's name, and a column's."""


def main_table(results: SweepResults) -> Table:
    metric = results.task.headline
    rows = {results.place(row): row for row in results.rows}
    scores = {place: _scores(row, metric) for place, row in rows.items()}
    p_values = {
        place: paired_p_value(differences)
        for place, row in rows.items()
        if len(differences := _differences(results, row)) > 1
    }
    significant = {place for place, p in holm(p_values).items() if p < _LEVEL}
    lines, columns = (list(dict.fromkeys(names)) for names in zip(*rows, strict=True))
    choose = max if metric.higher_is_better else min

    def cell(line: str, column: str) -> str:
        own = scores.get((line, column))
        if not own:
            row = rows.get((line, column))
            return "outdated" if row and row.outdated_cells else "n/a"
        text = metric.number(float(np.mean(own)))
        if len(own) > 1:
            text += f" ± {metric.number(sample_std(own))}"
        if (line, column) in significant:
            text += _MARK
        if coverage_of(list(rows[line, column].runs.values())):
            return f"{text} (clients missing)"
        best = choose(
            float(np.mean(one)) for (_, at), one in scores.items() if at == column and one
        )
        is_best = metric.number(float(np.mean(own))) == metric.number(best)
        return Bold(text) if is_best and len(lines) > 1 else text

    body = [[line, *(cell(line, column) for column in columns)] for line in lines]
    header = ["Method", *(column or metric.title for column in columns)]
    title = with_unit(f"Mean {metric.words} by method", metric)
    return Table(title, header, body, [_caption(results, len(p_values))])


def _score(run: Run, metric: Metric) -> float | None:
    score: float | None = run.summary[
        metric.target_key if run.plan.settings.target else metric.mean_key
    ]
    return score


def _scores(row: Row, metric: Metric) -> list[float]:
    """List a row's score in each seed. An unfinished row has none, since it would mislead."""
    scores = [_score(run, metric) for run in row.runs.values()] if row.status == "completed" else []
    return [score for score in scores if score is not None]


def _differences(results: SweepResults, row: Row) -> list[float]:
    metric, differences = results.task.headline, []
    for run, other in results.pairs(row, results.baseline) if row.status == "completed" else ():
        ours, theirs = _score(run, metric), _score(other, metric)
        is_paired = run.has_split_of(other) and run.scores.keys() == other.scores.keys()
        if is_paired and not other.is_outdated and ours is not None and theirs is not None:
            differences.append(ours - theirs)
    return differences


def paired_p_value(differences: Sequence[float]) -> float:
    """Compute the two-sided p-value of Student's t-test that the differences have a mean of 0."""
    error = np.std(differences, ddof=1) / np.sqrt(len(differences))
    if error < 1e-9:  # on few test images, seeds can agree exactly by chance
        return 1.0
    return float(2 * stdtr(len(differences) - 1, -abs(np.mean(differences)) / error))


def holm(p_values: dict[Place, float]) -> dict[Place, float]:
    """Adjust p-values for their number, by Holm's step-down method."""
    adjusted, largest = {}, 0.0
    for rank, place in enumerate(sorted(p_values, key=p_values.__getitem__)):
        largest = max(largest, (len(p_values) - rank) * p_values[place])
        adjusted[place] = min(1.0, largest)
    return adjusted


def _caption(results: SweepResults, tests: int) -> str:
    seeds = len({run.cell.seed for run in results.all_runs})
    has_target = any(run.plan.settings.target for run in results.chosen_runs)
    text = "On the domain left out" if has_target else "Over the clients' own test images"
    text += f", as the mean ± SD of {seeds} seeds." if seeds > 1 else ", with one seed."
    if len({row.method for row in results.rows}) > 1:
        text += " The best of each column is in bold."
    if tests:
        text += (
            f" {_MARK} differs from {results.baseline} at p < {_LEVEL}, by a two-sided t-test that "
            f"is paired by seed, with Holm's correction for {tests} {plural('test', tests)}."
        )
    return text
