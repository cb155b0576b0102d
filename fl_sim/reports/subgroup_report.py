"""The part of a report that gives the scores by subgroup, and the gaps between them."""

from collections.abc import Mapping, Sequence
from typing import Any

from fl_sim.metrics.breakdown import GroupRow, ScoreOptions
from fl_sim.metrics.gaps import Gap, RowsByColumn
from fl_sim.metrics.metric import Metric
from fl_sim.metrics.results import SiteDetails
from fl_sim.reports.page import Part, Plot
from fl_sim.reports.score_tables import digits_of, with_interval
from fl_sim.reports.table_formats import Table

SMALL = 30
"""A subgroup with fewer patients than this is marked."""
_MAX_ROWS_DRAWN = 60


def parts(columns: RowsByColumn, metrics: Sequence[Metric], gaps: Sequence[Gap]) -> list[Part]:
    rows = {
        (column, value): row for column, groups in columns.items() for value, row in groups.items()
    }
    if not rows:
        return []
    result: list[Part] = [scores_table("By subgroup", rows, metrics), _gap_table(gaps)]
    if len(rows) <= _MAX_ROWS_DRAWN:
        from fl_sim.reports.clinical_plots import forest  # drawing is slow to load

        panels = {
            metric.axis_label: [row.estimates.get(metric.name) for row in rows.values()]
            for metric in metrics
        }
        picture = forest([f"{column}: {value}" for column, value in rows], panels)
        result.append(Plot("Each subgroup's scores", picture, "With their 95% intervals."))
    return result


def sites_table(sites: SiteDetails, options: ScoreOptions) -> Table:
    """Tabulate the sites whose `min-count` keeps them out of the sums."""
    rows = {("site", name): row for name, row in sites.rows.items()}
    table = scores_table("Sites with a min-count", rows, options.group_metrics)
    table.notes.append("Such a site sends no sums, and no score from which a small count follows.")
    return table


def parts_without_sums(sites: SiteDetails, options: ScoreOptions) -> list[Part]:
    """Report an evaluation to which no site has sent sums."""
    by_subgroup = parts(sites.subgroup_rows, options.group_metrics, sites.gaps(options))
    return [sites_table(sites, options), *by_subgroup]


def scores_table(
    title: str, rows: Mapping[tuple[str, str], GroupRow], metrics: Sequence[Metric]
) -> Table:
    cells = [
        [
            f"{column}: {value}" + (" (small)" if row.patients < SMALL else ""),
            f"{row.images:,}",
            f"{row.patients:,}",
            *(
                with_interval(row.estimates.get(metric.name), digits=digits_of(metric))
                for metric in metrics
            ),
        ]
        for (column, value), row in rows.items()
    ]
    note = f"With 95% intervals. A small group has under {SMALL} patients, so read it with care."
    header = ["", "Images", "Patients", *(metric.title for metric in metrics)]
    return Table(title, header, cells, [note])


def _gap_table(gaps: Sequence[Gap]) -> Table:
    rows = [
        [
            gap.column,
            gap.metric.title,
            f"{gap.worse} ({gap.metric.number(gap.scores[0])})",
            f"{gap.better} ({gap.metric.number(gap.scores[1])})",
            with_interval(gap.size, digits=digits_of(gap.metric)),
            "clear" if gap.is_clear else "may be chance",
        ]
        for gap in gaps
    ]
    note = (
        "These intervals are wider than the others, since they hold for all the pairs of subgroups "
        "at once. A score that rests on under ten patients is not compared. A gap shows where the "
        "model is weak, and not why: age, site and camera often go together."
    )
    return Table(
        "The largest gaps", ["Column", "Score", "Worse", "Better", "Gap", "Verdict"], rows, [note]
    )


def numbers(
    subgroups: dict[str, dict[str, dict[str, Any]]], by_site: RowsByColumn, gaps: Sequence[Gap]
) -> dict[str, Any]:
    """Make evaluation.json's `subgroups` and `gaps`. `by_site` has the rows that are not sums."""
    rows = {
        column: {value: row_numbers(row) for value, row in groups.items()}
        for column, groups in by_site.items()
    }
    marked = {
        column: {value: one | {"small": one["patients"] < SMALL} for value, one in groups.items()}
        for column, groups in (subgroups | rows).items()
    }
    listed = [
        {
            "column": gap.column,
            "score": gap.metric.name,
            "worse": gap.worse,
            "better": gap.better,
            "gap": gap.size,
            "clear": gap.is_clear,
        }
        for gap in gaps
    ]
    return {"subgroups": marked, "gaps": listed}


def row_numbers(row: GroupRow) -> dict[str, Any]:
    return {"images": row.images, "patients": row.patients, **row.estimates}
