"""Running a comparison, or resuming one that was interrupted."""

import logging
from pathlib import Path
from typing import Any

import tomli_w

from fl_sim.io.files import holds_other_things, write_text
from fl_sim.io.locks import LOCK_NAME, exclusive
from fl_sim.models.naming import is_own
from fl_sim.models.own_network import is_importable
from fl_sim.protocol.plan import Plan
from fl_sim.runs.execute.executor import Executor
from fl_sim.runs.execute.progress import OnRound, duration
from fl_sim.runs.plan.planning import Prepared
from fl_sim.settings.fields import RawSettings, validate
from fl_sim.settings.identity import default_out
from fl_sim.settings.spelling import underscored
from fl_sim.studies.compare.across_real import across_real_sites
from fl_sim.studies.compare.across_simulated import across_simulated_sites
from fl_sim.studies.compare.across_sites import ACROSS_FILE, MAX_SITES, AcrossSites
from fl_sim.studies.compare.candidates import WITHOUT_NOISE, candidates
from fl_sim.studies.compare.files import CANDIDATES, FEDERATED, NUMBERS, WINNER
from fl_sim.studies.compare.outcome import Outcome
from fl_sim.studies.compare.report import read_outcome, write_comparison
from fl_sim.studies.compare.selection import Candidate
from fl_sim.studies.compare.time_estimate import estimate_seconds
from fl_sim.studies.sweep.grid import Cell, Sweep
from fl_sim.studies.sweep.run import check_sweep, failure, run_cells
from fl_sim.utils.errors import InputError, plural
from fl_sim.utils.seeds import digest

log = logging.getLogger("fl_sim")


def run_comparison(
    given: RawSettings, executor: Executor, on_round: OnRound | None
) -> tuple[dict[str, Any], Path]:
    """Run the candidates, and return the contents of comparison.json with its folder."""
    out = Path(given.get("out") or _default_out(given))
    if not (out / CANDIDATES).is_dir() and holds_other_things(out, [LOCK_NAME]):
        raise InputError(f"{out} exists and is not a comparison's folder. Choose another `out`.")
    sweep = candidates(given)
    unfinished = check_sweep(sweep, out / CANDIDATES, executor, _require_validation)
    runs = [prepared for _, prepared in unfinished]
    left = estimate_seconds([run.plan for run in runs], _images_per_example(runs))
    if left:
        folds = validate(given).folds
        how_many = f"{len(left)} {plural('candidate' if folds == 1 else 'fold', len(left))}"
        log.info("%s to run, which will take about %s", how_many, duration(sum(left)))

    def begin(cell: Cell) -> OnRound | None:
        total = sum(left)
        this_one = left.pop(0)
        log.info("about %s left, of which %s for this one", duration(total), duration(this_one))
        if not on_round:
            return None
        name = f"{cell.method}, {cell.varied['scope']}"
        fold = {"fold": cell.varied["fold"]} if "fold" in cell.varied else {}
        return lambda record: on_round(record | {"candidate": name} | fold)

    with exclusive(out):
        if unfinished:  # any earlier answer was for other candidates
            is_same_field = all(cell.method.endswith(WITHOUT_NOISE) for cell, _ in unfinished)
            for name in (
                ("report.html",) if is_same_field else (WINNER, FEDERATED, NUMBERS, "report.html")
            ):
                (out / name).unlink(missing_ok=True)
        failed = run_cells(sweep, unfinished, out / CANDIDATES, executor, begin)
        outcome = read_outcome(out)
        _write_settings(out, outcome, sweep)
        try:
            _measure_across_sites(out, outcome, executor)
        finally:  # the rest of the answer stands without that
            numbers = write_comparison(out, outcome, with_page=validate(given).report)
    if failed:
        raise failure(failed, sweep)
    return numbers, out


def _images_per_example(runs: list[Prepared]) -> float:
    """Measure the mean size of a bag. That of real sites is not known."""
    caches = (images.cache for run in runs for own in run.data.values() for images in own.values())
    return next((float(cache.starts[-1] / cache.shape[0]) for cache in caches), 1)


def _default_out(given: RawSettings) -> Path:
    settings = validate(given)
    folder = default_out(
        settings.model_copy(update={"method": f"compare {given.get('method', '')}"})
    )
    return folder.with_name(folder.name.replace("--", "-"))


def _require_validation(plan: Plan) -> None:
    if not plan.has_validation:
        raise InputError(
            "compare chooses on validation images, and there are none. Raise `val-fraction`."
        )


def _measure_across_sites(out: Path, outcome: Outcome, executor: Executor) -> None:
    """Write across-sites.json, unless it is there for these very runs."""
    plan = outcome.plans[0]
    runs = [run.plan.job.run_id for one in outcome.completed for run in one.runs]
    key = digest(runs, plan.settings.positive, repr(plan.allowed))
    if AcrossSites.read(out).key == key:
        return
    (out / ACROSS_FILE).unlink(missing_ok=True)
    if not (outcome.learned and 1 < len(outcome.sites) <= MAX_SITES):
        why_not = f"that takes from 2 to {MAX_SITES} sites." if outcome.learned else ""
        across = AcrossSites(why_not=why_not)
    elif plan.settings.federation:
        across = across_real_sites(outcome, executor, out)
    else:
        across = across_simulated_sites(outcome)
    write_text(out / ACROSS_FILE, across.model_copy(update={"key": key}).model_dump_json() + "\n")


def _write_settings(out: Path, outcome: Outcome, sweep: Sweep) -> None:
    """Write the winner's settings and, if it trains alone, the best federated candidate's too."""
    federated = outcome.best("federated")
    _write_candidate(out / WINNER, outcome.winner, sweep, "The candidate that validation chose")
    (out / FEDERATED).unlink(missing_ok=True)
    if federated and federated is not outcome.winner:
        _write_candidate(out / FEDERATED, federated, sweep, "The best federated candidate")


def _write_candidate(file: Path, candidate: Candidate, sweep: Sweep, what: str) -> None:
    """Write only the settings that were set, so that the defaults suit wherever it is run."""
    raw = next(raw for cell, raw in sweep.cells if cell == candidate.first.cell)
    if "fold" in raw:
        raw = {key: value for key, value in raw.items() if key not in ("folds", "fold", "report")}
    written = {
        key: value for key, value in validate(raw).as_written().items() if underscored(key) in raw
    }
    heading = (
        f"# {what}. Read report.html before deploying it.\n"
        f"# On real sites: fl-sim run {file.name} --federation kits/server\n"
    )
    model = written.get("model", "")
    if is_own(model) and not is_importable(model):
        log.warning(
            "%s names a function of this process. To run it, put that in a module.", file.name
        )
    write_text(file, heading + tomli_w.dumps(written))
