"""The cohort table, which says who and what each site has, and the plots that go with it."""

from collections.abc import Mapping
from typing import Any

from fl_sim.data.checks.cohorts import Cohorts, counted, mean_level, typical_side
from fl_sim.data.cohort import SIZE_EDGES
from fl_sim.protocol.plan import Plan
from fl_sim.protocol.queries import Cohort
from fl_sim.reports.page import Part, Plot
from fl_sim.reports.table_formats import Table
from fl_sim.utils.errors import listing

_MAX_CLASS_COLUMNS = 8
_MAX_SITES_DRAWN = 64
_WITHHELD = "withheld"
_SIZE_BINS = [f"under {SIZE_EDGES[0]}", *(f"{edge}+" for edge in SIZE_EDGES)]


def cohorts_of(plan: Plan) -> dict[str, Cohort]:
    """Describe a run's clients as far as its plan can. Real sites disclose only their sizes."""
    cohorts = {}
    for name, sizes in plan.split_sizes.items():
        total = sizes.n_train + sizes.n_val + sizes.n_test
        noised = plan.job.sizes.get(name)
        counts_patients = bool(noised and sizes.n_patients)
        counts = dict(sorted(sizes.class_counts.items()))
        if counts and len(plan.job.classes) <= _MAX_CLASS_COLUMNS:  # it fixes the columns' order
            counts = dict.fromkeys(range(len(plan.job.classes)), 0) | counts
        cohorts[name] = Cohort(
            images=None if counts_patients else total,
            patients=total if counts_patients else plan.patients_by_client.get(name),
            classes={plan.job.classes[label]: count for label, count in counts.items()},
            noise=noised.noise if noised else 0,
        )
    return cohorts


def cohort_table(cohorts: Cohorts, title: str = "The cohort") -> Table:
    """Tabulate each site, leaving out the columns that no site has."""
    classes = list(dict.fromkeys(name for cohort in cohorts.values() for name in cohort.classes))
    columns = {
        "Patients": [_number(cohort.patients) for cohort in cohorts.values()],
        "Images": [_number(cohort.images) for cohort in cohorts.values()],
    }
    if len(classes) > _MAX_CLASS_COLUMNS:
        classes = ["Commonest classes"]
        by_class = [[_commonest(cohort) for cohort in cohorts.values()]]
    else:
        by_class = [[_class_cell(cohort, name) for cohort in cohorts.values()] for name in classes]
    pixels = {
        "Typical size": [_size(cohort) for cohort in cohorts.values()],
        "Mean grey level": [_mean_level(cohort) for cohort in cohorts.values()],
        "Grey images": [_grey_share(cohort) for cohort in cohorts.values()],
    }
    every = [*columns.items(), *zip(classes, by_class, strict=True), *pixels.items()]
    shown = [(heading, cells) for heading, cells in every if any(cells)]
    rows = [
        [f"{site} (noised)" if cohort.noise else site, *(cells[row] for _, cells in shown)]
        for row, (site, cohort) in enumerate(cohorts.items())
    ]
    return Table(title, ["Site", *(heading for heading, _ in shown)], rows, _notes(cohorts, rows))


def _notes(cohorts: Cohorts, rows: list[list[str]]) -> list[str]:
    notes = []
    noise = max((cohort.noise for cohort in cohorts.values()), default=0)
    if noise:
        notes.append(
            f"Noised counts are off by about {noise:.0f} each, and count a patient once, however "
            "many images they have."
        )
    if any(_WITHHELD in row[1:] for row in rows):
        notes.append(
            "A site withholds counts below its `min-count`, and those that would show one."
        )
    if not any(cohort.classes for cohort in cohorts.values()):
        notes.append(
            "Real sites tell a run only their sizes. `fl-sim data --federation` asks more."
        )
    return notes


def _number(count: int | None) -> str:
    return "" if count is None else f"{count:,}"


def _class_cell(cohort: Cohort, name: str) -> str:
    count = cohort.classes.get(name, 0)
    if not cohort.classes:
        return ""
    return _WITHHELD if count is None else f"{count:,} ({min(1, count / counted(cohort)):.0%})"


def _commonest(cohort: Cohort) -> str:
    counts = {name: count for name, count in cohort.classes.items() if count}
    names = sorted(counts, key=lambda name: -counts[name])
    return listing((f"{name} ({counts[name]:,})" for name in names), most=3)


def _size(cohort: Cohort) -> str:
    if cohort.median_size:
        return "{} × {}".format(*cohort.median_size)
    side = typical_side(cohort)
    if side is None:
        return ""
    return _SIZE_BINS[0] if side < SIZE_EDGES[0] else f"{side}+"


def _mean_level(cohort: Cohort) -> str:
    return f"{mean_level(cohort):.0f}" if cohort.intensities else ""


def _grey_share(cohort: Cohort) -> str:
    return "" if cohort.grey is None else f"{min(1, cohort.grey / counted(cohort)):.0%}"


def cohort_plots(cohorts: Cohorts) -> list[Part]:
    from fl_sim.reports import plots  # imported late, since --json draws nothing

    if len(cohorts) > _MAX_SITES_DRAWN:
        return []
    intensities = {site: cohort.intensities for site, cohort in cohorts.items()}
    sizes = {
        site: [(count or 0) / counted(cohort) for count in cohort.sizes]
        for site, cohort in cohorts.items()
    }
    note = (
        "Grey levels are those of the decoded images, over all their channels. Sizes are of the "
        "files, by their longer side."
    )
    return [Plot("Grey levels and sizes", plots.histograms(intensities, sizes, _SIZE_BINS), note)]


def cohort_numbers(cohorts: Mapping[str, Cohort]) -> dict[str, Any]:
    return {site: cohort.model_dump(mode="json") for site, cohort in cohorts.items()}
