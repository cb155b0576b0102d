"""Each row of a sweep against its baseline, image by image."""

from fl_sim.clinical.differences import difference
from fl_sim.clinical.evidence import Evidence, Findings
from fl_sim.reports.score_tables import SCORE_NAMES, with_interval
from fl_sim.reports.table_formats import Table
from fl_sim.sweeps.results import Results, Row, Run

_MOST_ROWS = 40


def on_the_same_images(ours: Findings, theirs: Findings) -> tuple[list[Evidence], list[Evidence]]:
    both = [name for name in ours.clients if name in theirs.clients]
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
        "Over all the test images of one seed, or those of the domain left out. The AUC compares "
        "images within a client."
    )
    header = ["Method", "Seed", *SCORE_NAMES.values()]
    return [Table(f"Points over {results.baseline}", header, rows, [how, what])] * bool(rows)


def _cells(results: Results, row: Row) -> list[str]:
    for run, other in results.pairs(row, results.baseline)[:1]:
        if sides := _sides(run, other):
            gaps = [difference(key, *sides) for key in SCORE_NAMES]
            return [row.label, str(run.cell.seed), *(with_interval(gap, "+") for gap in gaps)]
    return []


def _sides(run: Run, other: Run) -> tuple[list[Evidence], list[Evidence]] | None:
    ours, theirs = run.findings, other.findings
    if not (ours and theirs and run.has_split_of(other) and ours.classes == theirs.classes):
        return None
    if ours.target and theirs.target:
        same = len({one.plan.fingerprints["images of the server"] for one in (run, other)}) == 1
        return ([ours.target], [theirs.target]) if same else None
    sides = on_the_same_images(ours, theirs)
    return sides if sides[0] and not run.plan.settings.target else None
