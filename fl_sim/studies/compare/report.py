"""A comparison's report.html and comparison.json, from the runs in its folder."""

import json
from pathlib import Path
from typing import Any

from fl_sim.io.files import write_json
from fl_sim.metrics.auc import AUC
from fl_sim.reports import clinical_plots
from fl_sim.reports.page import Link, Part, Plot, write_page
from fl_sim.reports.run_report import cohort_parts
from fl_sim.reports.score_tables import with_interval
from fl_sim.reports.table_formats import Table, byte_size
from fl_sim.runs.execute.progress import duration
from fl_sim.runs.plan.site_limits import noisy_choice_warning
from fl_sim.studies.compare.answer import answer, direction
from fl_sim.studies.compare.outcome import Outcome
from fl_sim.studies.compare.selection import name_of, validation_score
from fl_sim.studies.sweep.report import privacy_lead
from fl_sim.studies.sweep.results import Run, read_results
from fl_sim.studies.sweep.tables import validation_text
from fl_sim.utils.errors import RunError

CANDIDATES, WINNER, NUMBERS = "candidates", "winner.toml", "comparison.json"
_FORMAT = 1
_MAX_SITES_DRAWN = 100
_METHODS = {
    "closed-form": "a linear classifier on the frozen network, solved from sums",
    "closed-form with own prior": "the same, adjusted to how common each class is at a site",
    "lora": "small low-rank changes to the frozen network",
    "fedperfix-prefix-only": "shared adapters on the frozen network, and each site's classifier",
    "fedavg": "the whole network, averaged",
    "fedbn": "the network averaged, but for each site's own normalization layers",
    "fedrep": "the network averaged, but for each site's own classifier",
    "fedperfix": "the network averaged, with each site's own adapters and classifier",
}


def read_outcome(out: Path) -> Outcome:
    outcome = Outcome(read_results(out / CANDIDATES).all_runs)
    if not outcome.deployable:
        raise RunError(
            f"no candidate has a result on validation images: see {out / CANDIDATES}/report.html."
        )
    return outcome


def write_comparison(out: Path, outcome: Outcome, with_page: bool = True) -> dict[str, Any]:
    """Write report.html and comparison.json, and return the latter's contents."""
    sentences = answer(outcome)
    warnings = _warnings(outcome)
    numbers = {"format": _FORMAT, "answer": sentences, "warnings": warnings, **outcome.as_json()}
    results = outcome.results(outcome.winner)
    if results:
        of_winner = results.overall.task.report(results).numbers()
        numbers |= {key: of_winner[key] for key in ("positive", "subgroups", "gaps")}
    write_json(out / NUMBERS, numbers)
    if with_page:
        _write_page(out, outcome, sentences, warnings)
    stored: dict[str, Any] = json.loads(json.dumps(numbers))
    return stored


def _write_page(out: Path, outcome: Outcome, sentences: list[str], warnings: list[str]) -> None:
    winner = outcome.winner
    parts = [*_candidates(outcome), *_sites(outcome)]
    results = outcome.results(winner) or winner.results
    if results:
        report = results.overall.task.report(results, f"All the clients: {name_of(winner)}")
        parts += [*report.lead_parts(), *report.parts()]
    whose = "the winner's" if outcome.learned else "that candidate's"
    lead = [
        "Federated means that sites train together and no image leaves them. Alone, each trains "
        "by itself. Pooled, one party has all the images, which shows what could be reached. "
        "The AUC is how often, in percent, an image of a class is rated above one of another: "
        "50 is guessing, and 100 is perfect. "
        f"From “Scores on the test images” on, this page is {whose} clinical evaluation.",
        *privacy_lead(outcome.runs),
        Link(f"{WINNER}: its settings, for fl-sim run", WINNER),
        Link("Learning curves and costs of all the candidates", f"{CANDIDATES}/report.html"),
    ]
    title = "Should we federate, and with what?"
    write_page(
        out / "report.html", title, lead, parts + cohort_parts(winner.plan), warnings, sentences
    )


def _warnings(outcome: Outcome) -> list[str]:
    warnings = [
        f"{name_of(run)} has no result ({run.status}), so the answer leaves it out."
        for run in outcome.runs
        if run.status != "completed"
    ]
    noisy = noisy_choice_warning(outcome.winner.plan)
    if noisy:
        warnings.append(noisy)
    best = list(filter(None, map(outcome.best, ("federated", "alone", "pooled"))))
    names_by_warning: dict[str, list[str]] = {}
    for run in best:
        for warning in run.summary["warnings"]:
            names_by_warning.setdefault(warning, []).append(f"({name_of(run)})")
    for warning, names in names_by_warning.items():
        is_everywhere = len(names) == len(best)
        warnings.append(warning if is_everywhere else f"in {' and '.join(names)}, {warning}")
    return warnings


def _candidates(outcome: Outcome) -> list[Part]:
    settings = outcome.winner.plan.settings
    done = [run for run in outcome.runs if run.results]
    words = outcome.metric.words
    header = [f"Validation {outcome.winner.selection_metric.words}"]
    header += [metric.title for metric in outcome.task.reported_metrics]
    used = {run.cell.method: _METHODS.get(run.cell.method) for run in outcome.runs}
    notes = [
        "The winner, and the best of each kind, are chosen by the validation column alone. The "
        "other scores are of the test images, in percent, with 95% intervals. Here the AUC "
        "compares images within a site, so it can differ from that of all the images together.",
        "; ".join(f"{name} is {meaning}" for name, meaning in used.items() if meaning)
        + f". The network is {Path(settings.weights).name or settings.model}, at "
        f"{outcome.winner.plan.job.image_size} pixels.",
    ]
    rows = [_row(outcome, run) for run in done]
    table = Table("Candidates", ["Candidate", *header, "Uploaded", "Time"], rows, notes)
    scores = {name_of(run): outcome.score(run) for run in done}
    scored = {name: score for name, score in scores.items() if score}
    if not scored:
        return [table]
    choices = outcome.task.choices_per_decision(len(outcome.winner.plan.job.classes))
    chance = 50 if outcome.metric is AUC else 100 / choices
    picture = clinical_plots.intervals(scored, f"test {words}, %", chance)
    note = (
        "The grey line is guessing. Two intervals can overlap though one candidate is clearly "
        "better, since both saw the same images: the answer above allows for that."
    )
    return [table, Plot(f"Each candidate's {words}", picture, note)]


def _row(outcome: Outcome, run: Run) -> list[str]:
    name = name_of(run)
    if run is outcome.winner:
        name += " (winner)" if outcome.learned else " (best on validation)"
    federated = run.plan.settings.scope == "federated"
    return [
        Link(name, f"{CANDIDATES}/{run.cell.folder}/report.html"),
        validation_text(run.selection_metric, validation_score(run)),
        *(with_interval(outcome.score(run, metric)) for metric in outcome.task.reported_metrics),
        byte_size(run.summary["bytes_up"]) if federated else "",
        duration(run.summary["seconds"]),
    ]


def _sites(outcome: Outcome) -> list[Part]:
    """Compare the best federated and the best alone candidate, site by site."""
    federated, alone = outcome.best("federated"), outcome.best("alone")
    words = outcome.metric.words
    if not (federated and alone):
        return []
    gaps = outcome.over_alone_by_site
    sizes = outcome.winner.plan.split_sizes
    rows = [
        [
            site,
            *map(str, (sizes[site].n_train, sizes[site].n_test)),
            *(with_interval(outcome.score(run, site=site)) for run in (federated, alone)),
            with_interval(gap, "+"),
            {1: "helps", 0: "cannot tell", -1: "harms"}[direction(gap)],
        ]
        for site, gap in gaps.items()
    ]
    how = (
        "Real sites send only sums, which cannot be paired, so a difference's interval is wider "
        "than a paired bootstrap's."
        if federated.plan.settings.federation
        else "A difference's interval is from a paired bootstrap over patients, or over images "
        "where the data has no group column."
    )
    notes = [
        f"The {words} of {name_of(federated)} and of {name_of(alone)}. {how} "
        "Where federating changes nothing, chance alone still shows a difference at about "
        "one site in twenty."
    ]
    header = ["Site", "Training", "Test", "Federated", "Alone", "Difference", "Federating"]
    parts: list[Part] = [Table("Each site, federated and alone", header, rows, notes)]
    known = {site: gap for site, gap in gaps.items() if gap}
    drawn = dict(sorted(known.items(), key=lambda item: -item[1].value))
    if 0 < len(drawn) <= _MAX_SITES_DRAWN:
        label = f"points of {words} over training alone"
        parts.append(Plot("What each site gains", clinical_plots.intervals(drawn, label, 0)))
    return parts
