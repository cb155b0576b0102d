"""`fl-sim data --federation`, which asks real sites what data they have."""

from collections.abc import Iterator, Sequence

from fl_sim.data.checks.classes import diagnose_class_names, diagnose_site_classes
from fl_sim.data.checks.cohorts import diagnose_cohorts
from fl_sim.data.cohort import INTENSITY_BINS, SIZE_EDGES, from_noised
from fl_sim.data.selections import label_codes
from fl_sim.models.naming import fixed_image_size, max_image_size
from fl_sim.protocol.job import Job
from fl_sim.protocol.messages import SiteInfo
from fl_sim.protocol.queries import Cohort, PutQuery, Query
from fl_sim.settings.fields import Settings
from fl_sim.utils.diagnostics import messages
from fl_sim.utils.errors import RunError, listing
from fl_sim.utils.names import name_key, natural_order, unify


def survey_sites(settings: Settings, put_query: PutQuery) -> tuple[dict[str, Cohort], list[str]]:
    """Return each site's cohort, and the warnings about how they differ."""
    settings = settings.model_copy(update={"dicom_decoding": settings.dicom_decoding or "standard"})
    image_size = fixed_image_size(settings) or max_image_size(settings)
    job = Job(run_id="", settings=settings, classes=(), clients=(), image_size=image_size)
    answers = dict(sorted(put_query("statistics", job, Query(), {}).items()))
    cohorts = {site: _cohort(site, info) for site, info in answers.items()}
    held = {site: _named(list(one.classes), settings.classes) for site, one in cohorts.items()}
    classes = natural_order(set(unify([name for names in held.values() for name in names])))
    classes = list(dict.fromkeys([*settings.classes, *classes]))
    cohorts = {site: _with_classes(one, held[site], classes) for site, one in cohorts.items()}
    diagnostics = [*diagnose_site_classes(held), *diagnose_class_names(classes)]
    warnings = messages([*diagnostics, *diagnose_cohorts(cohorts)], "warning")
    return cohorts, [*warnings, *exact_sites_warnings(settings, cohorts)]


def exact_sites_warnings(settings: Settings, cohorts: dict[str, Cohort]) -> Iterator[str]:
    exact = [site for site, cohort in cohorts.items() if not cohort.noise]
    if settings.epsilon and exact:
        yield (
            f"the figures of {listing(exact)} are exact. Outside a run, only a site whose own "
            "policy has `epsilon` adds noise."
        )


def _cohort(site: str, info: SiteInfo) -> Cohort:
    try:
        cohort = info.cohort
        if info.noised_cohort and info.limit:
            sent, by_patient = info.noised_cohort, info.limit.unit == "patient"
            cohort = from_noised(sent.tables, sent.noise, info.classes, by_patient)
        if not cohort or len(cohort.intensities) != INTENSITY_BINS:
            raise ValueError("it has no histogram")
        if len(cohort.sizes) not in (0, len(SIZE_EDGES) + 1):
            raise ValueError("it has other bins of sizes")
    except (KeyError, ValueError) as error:
        raise RunError(f"site '{site}' gave an unreadable answer: {str(error)[:200]}") from error
    return cohort


def _named(own: list[str], declared: tuple[str, ...]) -> list[str]:
    """Call a site's classes by the names that `classes` gives them, as a run would."""
    codes = label_codes(declared, tuple(own)).tolist() if declared else [-1] * len(own)
    return [name if code < 0 else declared[code] for name, code in zip(own, codes, strict=True)]


def _with_classes(cohort: Cohort, names: Sequence[str], classes: Sequence[str]) -> Cohort:
    """Give a cohort a count for each of the federation's classes, in one order and spelling."""
    counts = dict(zip(map(name_key, names), cohort.classes.values(), strict=True))
    by_class = {name: counts.get(name_key(name), 0) for name in classes}
    return cohort.model_copy(update={"classes": by_class})
