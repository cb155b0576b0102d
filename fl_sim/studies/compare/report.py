"""A comparison's comparison.json, from the runs in its folder."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from fl_sim.io.files import read_versioned, write_json
from fl_sim.runs.plan.site_limits import noisy_choice_warning
from fl_sim.studies.compare.across_sites import AcrossSites
from fl_sim.studies.compare.answer import answer, how_sure
from fl_sim.studies.compare.candidates import WITHOUT_NOISE
from fl_sim.studies.compare.files import CANDIDATES, NUMBERS
from fl_sim.studies.compare.outcome import DEPLOYABLE, Outcome
from fl_sim.studies.compare.page import write_comparison_page
from fl_sim.studies.compare.recommendation import decision_of, recommendation
from fl_sim.studies.compare.selection import Candidate, by_candidate
from fl_sim.studies.sweep.results import read_results
from fl_sim.utils.errors import InputError, RunError

_FORMAT = 1
_MAX_WARNINGS = 12


def read_outcome(out: Path) -> Outcome:
    """Read a comparison. One that has named its winner keeps it, and the rule that chose it."""
    candidates = by_candidate(read_results(out / CANDIDATES).all_runs)
    outcome = Outcome(candidates)
    with suppress(InputError, KeyError):
        stored = read_versioned(out / NUMBERS, _FORMAT)
        names = {one.name for one in candidates if not one.is_reference}
        if names == {name for name in stored["candidates"] if WITHOUT_NOISE not in name}:
            outcome = Outcome(candidates, stored.get("standard_errors", 0), stored["winner"])
    if not outcome.best(*DEPLOYABLE):
        raise RunError(
            f"no candidate has a result on validation images: see {out / CANDIDATES}/report.html."
        )
    return outcome


def write_comparison(out: Path, outcome: Outcome, with_page: bool = True) -> dict[str, Any]:
    """Write comparison.json and report.html, and return the former's contents."""
    across, settings = AcrossSites.read(out), outcome.plans[0].settings
    are_real = settings.has_named_clients
    summary = [recommendation(outcome)]
    if outcome.learned:
        summary += [how_sure(outcome), across.for_a_new_hospital(outcome.metric, are_real)]
    results = outcome.results(outcome.winners)
    of_winner = results.overall.task.report(results).numbers() if results else {}
    numbers = {
        "format": _FORMAT,
        "recommendation": summary[0],
        "decision": decision_of(outcome),
        "summary": list(filter(None, summary)),
        "answer": answer(outcome),
        "warnings": _warnings(outcome),
        "winner": outcome.winner.name,
        "standard_errors": outcome.errors,
        "folds": outcome.folds,
        "chosen_by_fold": [Candidate((run,)).name for run in outcome.winners],
        "learned": outcome.learned,
        "score": outcome.metric.name,
        "federated_minus_alone": outcome.over_alone,
        "federated_minus_pooled": outcome.over_pooled,
        "federated_minus_no_noise": outcome.over_no_noise,
        "federated_minus_alone_by_client": outcome.over_alone_by_site,
        "cross_site": across.cross_site,
        "unseen_site": {
            site: one.model_dump(exclude={"scores"}) | {"borrowed": one.borrowed} | one.scores
            for site, one in across.unseen.items()
        },
        **{key: of_winner.get(key) for key in ("positive", "subgroups", "gaps")},
        "candidates": {one.name: _candidate_numbers(outcome, one) for one in outcome.candidates},
    }
    write_json(out / NUMBERS, numbers)
    stored: dict[str, Any] = json.loads(json.dumps(numbers))
    if with_page:
        write_comparison_page(out, outcome, across, stored)
    return stored


def _candidate_numbers(outcome: Outcome, candidate: Candidate) -> dict[str, Any]:
    folders = [f"{CANDIDATES}/{run.cell.folder}" for run in candidate.runs]
    return {
        "folder": folders[0],
        "folders": folders,
        "status": candidate.status,
        "validation": candidate.validation_score,
        "test": outcome.score(candidate.runs) if candidate.status == "completed" else None,
    }


def _warnings(outcome: Outcome) -> list[str]:
    warnings = [
        f"{one.name} has no result ({one.status}), so the answer leaves it out."
        for one in outcome.candidates
        if one.status != "completed"
    ]
    noisy = noisy_choice_warning(outcome.winner.first.plan)
    if noisy:
        warnings.append(noisy)
    best = list(filter(None, map(outcome.best, ("federated", "alone", "pooled"))))
    of_data = outcome.plans[0].warnings  # the folds' differ only in their counts
    names_by_warning: dict[str, list[str]] = {}
    for candidate in best:
        for fold, run in enumerate(candidate.runs, start=1):
            name = candidate.name + (f", fold {fold}" if outcome.folds > 1 else "")
            for warning in run.summary["warnings"]:
                if fold == 1 or warning not in run.plan.warnings:
                    names_by_warning.setdefault(warning, []).append(f"({name})")
    of_runs = []
    for warning, names in names_by_warning.items():
        is_everywhere = warning in of_data if outcome.folds > 1 else len(names) == len(best)
        of_runs.append(warning if is_everywhere else f"in {' and '.join(names)}, {warning}")
    results = outcome.results(outcome.winners) if outcome.folds > 1 else None
    if len(of_runs) > _MAX_WARNINGS:
        rest = f"{CANDIDATES}/report.html has {len(of_runs) - _MAX_WARNINGS} more warnings."
        of_runs = [*of_runs[:_MAX_WARNINGS], rest]
    return warnings + of_runs + (results.warnings() if results else [])
