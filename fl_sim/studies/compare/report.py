"""A comparison's report.html and comparison.json, from the runs in its folder."""

import json
from pathlib import Path
from typing import Any

from fl_sim.io.files import write_json
from fl_sim.reports import clinical_plots
from fl_sim.reports.page import Link, Part, Plot, write_page
from fl_sim.reports.run_report import split_plot
from fl_sim.reports.score_tables import SCORE_NAMES, with_interval
from fl_sim.reports.table_formats import Table, byte_size
from fl_sim.runs.execute.progress import duration
from fl_sim.runs.plan.site_limits import about_noisy_choice
from fl_sim.studies.compare.answer import SCORE_WORDS, answer, direction
from fl_sim.studies.compare.outcome import Outcome
from fl_sim.studies.compare.selection import name_of, validation_score
from fl_sim.studies.sweep.report import privacy_lead
from fl_sim.studies.sweep.results import Run, read_results
from fl_sim.utils.errors import RunError

CANDIDATES, WINNER, NUMBERS = "candidates", "winner.toml", "comparison.json"
_FORMAT = 1
_MOST_SITES_DRAWN = 100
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
    rows = read_results(out / CANDIDATES).rows
    outcome = Outcome([run for row in rows for runs in row.candidates.values() for run in runs])
    if not outcome.deployable:
        raise RunError(
            f"no candidate has a result on validation images: see {out / CANDIDATES}/report.html."
        )
    return outcome


def write_comparison(out: Path, outcome: Outcome) -> dict[str, Any]:
    winner, sentences, warnings = outcome.winner, answer(outcome), _warnings(outcome)
    numbers = {"format": _FORMAT, "answer": sentences, "warnings": warnings, **outcome.as_json()}
    write_json(out / NUMBERS, numbers)
    parts = [*_candidates(outcome), *_sites(outcome)]
    if results := outcome.results(winner) or winner.results:
        parts += results.overall.task.report(results, f"All the clients: {name_of(winner)}").parts()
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
        out / "report.html", title, lead, parts + split_plot(winner.plan), warnings, sentences
    )
    stored: dict[str, Any] = json.loads(json.dumps(numbers))
    return stored


def _warnings(outcome: Outcome) -> list[str]:
    warnings = [
        f"{name_of(run)} has no result ({run.status}), so the answer leaves it out."
        for run in outcome.runs
        if run.status != "completed"
    ]
    if noisy := about_noisy_choice(outcome.winner.plan):
        warnings.append(noisy)
    best = [outcome.best(scope) for scope in ("federated", "alone", "pooled")]
    names: dict[str, list[str]] = {}
    for run in filter(None, best):
        for warning in run.summary["warnings"]:
            names.setdefault(warning, []).append(f"({name_of(run)})")
    everywhere = [text for text in names if len(names[text]) == sum(map(bool, best))]
    return warnings + [
        text if text in everywhere else f"in {' and '.join(names[text])}, {text}" for text in names
    ]


def _candidates(outcome: Outcome) -> list[Part]:
    settings, done = outcome.winner.plan.settings, [r for r in outcome.runs if r.results]
    words, chosen_by = SCORE_WORDS[outcome.score_name], settings.select_by.replace("-", "_")
    header = [f"Validation {SCORE_WORDS.get(chosen_by, chosen_by)}", *SCORE_NAMES.values()]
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
    scored = {name_of(run): score for run in done if (score := outcome.score(run))}
    if not scored:
        return [table]
    choices = outcome.task.choices(len(outcome.winner.plan.job.classes))
    chance = 50 if outcome.score_name == "auc" else 100 / choices
    picture = clinical_plots.intervals(scored, f"test {words}, %", chance)
    note = (
        "The grey line is guessing. Two intervals can overlap though one candidate is surely "
        "better, since both saw the same images: the answer above allows for that."
    )
    return [table, Plot(f"Each candidate's {words}", picture, note)]


def _row(outcome: Outcome, run: Run) -> list[str]:
    mark = " (winner)" if outcome.learned else " (best on validation)"
    name, score = name_of(run) + mark * (run is outcome.winner), validation_score(run)
    digits = 3 if run.plan.settings.select_by == "loss" else 1
    federated = run.plan.settings.scope == "federated"
    return [
        Link(name, f"{CANDIDATES}/{run.cell.folder}/report.html"),
        "n/a" if score is None else f"{score:.{digits}f}",
        *(with_interval(outcome.score(run, key)) for key in SCORE_NAMES),
        byte_size(run.summary["bytes_up"]) if federated else "",
        duration(run.summary["seconds"]),
    ]


def _sites(outcome: Outcome) -> list[Part]:
    federated, alone, words = outcome.best("federated"), outcome.best("alone"), outcome.score_name
    if not (federated and alone):
        return []
    gaps, held = outcome.over_alone_by_site, outcome.winner.plan.split_sizes
    rows = [
        [
            site,
            *map(str, (held[site].n_train, held[site].n_test)),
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
        f"The {SCORE_WORDS[words]} of {name_of(federated)} and of {name_of(alone)}. {how} "
        "Where federating changes nothing, luck still marks about one site in twenty."
    ]
    header = ["Site", "Training", "Test", "Federated", "Alone", "Difference", "Federating"]
    parts: list[Part] = [Table("Each site, federated and alone", header, rows, notes)]
    drawn = dict(
        sorted(((s, gap) for s, gap in gaps.items() if gap), key=lambda one: -one[1].value)
    )
    if 0 < len(drawn) <= _MOST_SITES_DRAWN:
        label = f"points of {SCORE_WORDS[words]} over training alone"
        parts.append(Plot("What each site gains", clinical_plots.intervals(drawn, label, 0)))
    return parts
