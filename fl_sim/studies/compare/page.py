"""A comparison's report.html: the recommendation, a small table, and then the details."""

import math
from pathlib import Path
from typing import Any

from fl_sim.metrics.auc import AUC
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.protocol.job import counting_notes
from fl_sim.reports import clinical_plots
from fl_sim.reports.page import Link, Part, Plot, Prose, write_page
from fl_sim.reports.run_report import cohort_parts
from fl_sim.reports.score_tables import with_interval
from fl_sim.reports.table_formats import Table, byte_size
from fl_sim.runs.execute.progress import duration
from fl_sim.studies.compare.across_sites import AcrossSites
from fl_sim.studies.compare.files import CANDIDATES, FEDERATED, WINNER
from fl_sim.studies.compare.outcome import Outcome, Runs
from fl_sim.studies.compare.recommendation import direction
from fl_sim.studies.compare.selection import Candidate
from fl_sim.studies.sweep.report import privacy_lead
from fl_sim.studies.sweep.tables import validation_text
from fl_sim.utils.errors import listing
from fl_sim.utils.terminal import percent

_MAX_SITES_DRAWN = 100
_METHODS = {
    "closed-form": "a linear classifier on the frozen network, solved from sums",
    "closed-form with own prior": "the same, adjusted to how common each class is at a site",
    "lora": "small low-rank changes to the frozen network",
    "fedperfix-prefix-only": "shared adapters on the frozen network, and each site's head",
    "fedavg": "all that is trained, averaged",
    "fedbn": "all that is trained, averaged, but for each site's own normalization layers",
    "fedrep": "the network averaged, but for each site's own head",
    "fedperfix": "the network averaged, with each site's own adapters and head",
}
_TERMS = (
    "Federated, the sites train together and no image leaves them. Alone, each trains by itself. "
    "Pooled, one party has all the images, which shows what could be reached."
)
_POOLED_FOLDS = (
    "There, the folds' probabilities are pooled, though they come from different models. That "
    "lowers an AUC if those are calibrated differently. The AUCs before it rank images only within "
    "one fold and one site, and are the ones to decide by."
)


def write_comparison_page(
    out: Path, outcome: Outcome, across: AcrossSites, numbers: dict[str, Any]
) -> None:
    runs = [run for candidate in outcome.candidates for run in candidate.runs]
    whose = "the winner's" if outcome.learned else "that candidate's"
    details = [
        *numbers["answer"],
        *privacy_lead(runs),
        *counting_notes(outcome.plans[0].job.examples),
        f"After the sites' tables, this page is {whose} clinical evaluation.",
    ]
    if outcome.folds > 1 and outcome.metric.name == AUC.name:
        details.append(_POOLED_FOLDS)
    parts: list[Part] = [Prose("Why", {"": details})]
    parts += [*_across_sites(outcome, across), *_candidates(out, outcome), *_sites(outcome)]
    results = outcome.results(outcome.winners) or outcome.winner.first.results
    if results:
        label = (
            "All the clients" if outcome.folds > 1 else f"All the clients: {outcome.winner.name}"
        )
        report = results.overall.task.report(results, label)
        parts += [*report.lead_parts(), *report.parts()]
    links = {
        WINNER: f"{WINNER}: the settings of {outcome.winner.name}, for fl-sim run",
        FEDERATED: f"{FEDERATED}: those of the best federated candidate",
        f"{CANDIDATES}/report.html": "Learning curves and costs of all the candidates",
    }
    write_page(
        out / "report.html",
        "Should we federate, and with what?",
        [Link(text, file) for file, text in links.items() if (out / file).exists()],
        parts + cohort_parts(outcome.plans[0]),
        numbers["warnings"],
        numbers["summary"],
        _overview(outcome),
    )


def _overview(outcome: Outcome) -> Table:
    """Make the small table under the recommendation."""
    metrics = [outcome.metric, *(outcome.positive.metrics[:2] if outcome.positive else ())]
    has_twins = bool(outcome.federated_without_noise)
    ways = {
        "Federated": outcome.federated,
        "Federated, without noise": outcome.federated_without_noise,
        "Each site alone, private": outcome.chosen("alone") if has_twins else (),
        "Each site alone" + (", without noise" if has_twins else ""): outcome.alone,
        "All the images pooled": outcome.pooled,
    }
    rows = [
        [way, _methods(runs), *(with_interval(outcome.score(runs, metric)) for metric in metrics)]
        for way, runs in ways.items()
        if runs
    ]
    header = ["", "Method", *(metric.title for metric in metrics)]
    about = f" The scores are for {outcome.positive.words}." if outcome.positive else ""
    return Table("", header, rows, [f"{_TERMS} {outcome.comparison.terms}{about}"])


def _methods(runs: Runs) -> str:
    return listing(dict.fromkeys(run.cell.method for run in runs))


def _across_sites(outcome: Outcome, across: AcrossSites) -> list[Part]:
    words, parts = outcome.metric.words, list[Part]()
    rows = [
        [
            site,
            f"{one.images:,}",
            with_interval(one.federated),
            percent(one.borrowed),
            _range([score.value for score in one.borrowed_from.values() if score]),
        ]
        for site, one in across.unseen.items()
    ]
    header = ["Left out", "Images", "Federated without it", "Borrowed, on average", "Worst to best"]
    note = (
        f"The {words} on all of a site's images, of the {across.method} model of the other sites "
        "together, and of each one's own."
    )
    parts.append(Table("A hospital that took no part", header, rows, [note]))
    if across.own:
        values = {
            trained: [_value(by_site.get(site)) for site in outcome.sites]
            for trained, by_site in across.cross_site.items()
        }
        picture = clinical_plots.heat_map(values, outcome.sites, f"test {words}, %")
        note = f"Each site's own {across.method} model, and a federated one, at every site."
        parts.append(Plot("Each model at each site", picture, note))
    elif across.federated:
        text = "A site's own model is scored elsewhere only if its policy has `share-model = true`."
        parts.append(Prose("Each model at each site", {"": [text]}))
    return parts


def _value(score: Estimate | None) -> float:
    return score.value if score else math.nan


def _range(values: list[float]) -> str:
    return f"{min(values):.1f} to {max(values):.1f}" if values else "n/a"


def _candidates(out: Path, outcome: Outcome) -> list[Part]:
    first = outcome.winner.first
    settings, words = first.plan.settings, outcome.metric.words
    done = [one for one in outcome.completed if one.first.results]
    header = [f"Validation {first.selection_metric.words}"]
    header += [metric.title for metric in outcome.task.reported_metrics]
    frozen = ", and is frozen" if settings.backbone_lr == 0 else ""
    used = {one.method: _METHODS.get(one.method) for one in outcome.candidates}
    notes = [
        "The winner, and the best of each kind, are chosen on validation images alone. The "
        "other scores are of the test images, with 95% intervals." + outcome.comparison.metric_note,
        "; ".join(f"{name} is {meaning}" for name, meaning in used.items() if meaning)
        + f". The network is {Path(settings.weights).name or settings.model}, at "
        f"{first.plan.job.image_size} pixels{frozen}.",
    ]
    rows = [_row(out, outcome, candidate) for candidate in done]
    table = Table("Candidates", ["Candidate", *header, "Uploaded", "Time"], rows, notes)
    scores = {one.name: outcome.score(one.runs) for one in done}
    scored = {name: score for name, score in scores.items() if score}
    if not scored:
        return [table]
    results = done[0].first.results
    assert results
    chance = outcome.comparison.chance(outcome.metric, results.overall)
    picture = clinical_plots.intervals(scored, f"test {words}, %", chance)
    note = (
        f"The grey line is {outcome.comparison.without_skill}. Two intervals can overlap though "
        "one candidate is clearly better, since both saw the same images: the answer above "
        "allows for that."
    )
    return [table, Plot(f"Each candidate's {words}", picture, note)]


def _row(out: Path, outcome: Outcome, candidate: Candidate) -> list[str]:
    """Make a candidate's row. Its costs are those of one fold."""
    name, run = candidate.name, candidate.first
    if candidate is outcome.winner:
        name += " (winner)" if outcome.learned else " (best on validation)"
    page = f"{CANDIDATES}/{run.cell.folder}/report.html"
    scores = [outcome.score(candidate.runs, metric) for metric in outcome.task.reported_metrics]
    return [
        Link(name, page) if (out / page).exists() else name,
        validation_text(run.selection_metric, candidate.validation_score),
        *map(with_interval, scores),
        byte_size(run.summary["bytes_up"]) if candidate.scope == "federated" else "",
        duration(run.summary["seconds"]),
    ]


def _sites(outcome: Outcome) -> list[Part]:
    """Compare the best federated and the best alone candidate, site by site."""
    federated, alone = outcome.federated, outcome.alone
    words = outcome.metric.words
    if not (federated and alone):
        return []
    gaps = outcome.over_alone_by_site
    rows = [
        [
            site,
            str(outcome.plans[0].split_sizes[site].n_train),
            str(sum(plan.split_sizes[site].n_test for plan in outcome.plans)),
            *(with_interval(outcome.score(runs, site=site)) for runs in (federated, alone)),
            with_interval(gap, "+"),
            {1: "helps", 0: "cannot tell", -1: "harms"}[direction(gap)],
        ]
        for site, gap in gaps.items()
    ]
    how = (
        "Real sites send only sums, which cannot be paired, so a difference's interval is wider "
        "than a paired bootstrap's."
        if outcome.plans[0].settings.federation
        else "A difference's interval is from a paired bootstrap over patients, or over images "
        "where the data has no group column."
    )
    notes = [
        f"The {words} of {_methods(federated)}, federated, and of {_methods(alone)}, alone. {how} "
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
