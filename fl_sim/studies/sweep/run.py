"""Runs a sweep's cells, and keeps the folder that records them."""

import logging
from collections.abc import Callable
from pathlib import Path

from fl_sim.io.files import PARTIAL_SUFFIX, holds_other_things, write_text
from fl_sim.io.locks import LOCK_NAME, exclusive
from fl_sim.privacy.statement import describe_total_spending
from fl_sim.protocol.plan import Plan
from fl_sim.runs.execute.executor import Executor
from fl_sim.runs.execute.progress import OnRound
from fl_sim.runs.execute.resuming import check_resumable, is_complete
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.plan.defaults import defaults_kept_in
from fl_sim.runs.plan.planning import Prepared
from fl_sim.runs.plan.site_limits import require_room_for, validation_noise
from fl_sim.runs.results.summary import sound_summary
from fl_sim.settings.fields import RawSettings, validate
from fl_sim.settings.ignored import ignored_by_runs
from fl_sim.settings.spelling import dashed
from fl_sim.studies.sweep.grid import Cell, Sweep
from fl_sim.studies.sweep.report import write_sweep_report
from fl_sim.studies.sweep.results import SWEEP_FILE, SweepRecord
from fl_sim.utils.errors import InputError, RunError, listing
from fl_sim.utils.terminal import warn

log = logging.getLogger("fl_sim")


_SPLIT_DEFAULTS = frozenset(("partition", "val_fraction"))


def check_sweep(
    sweep: Sweep,
    out: Path,
    executor: Executor,
    check: Callable[[Plan], None] = lambda _: None,
    flags: RawSettings | None = None,
) -> list[tuple[Cell, Prepared]]:
    """Plan every cell, and return those that are still to be run. Warn of ignored `flags`."""
    ours = (LOCK_NAME, SWEEP_FILE + PARTIAL_SUFFIX)
    if not (out / SWEEP_FILE).exists() and holds_other_things(out, ours):
        raise InputError(f"{out} exists and is not a sweep folder. Choose another `out`.")
    unfinished, requested = [], []
    defaulted: dict[tuple[str, bool], object] = {}
    kept: dict[str, RawSettings] = {}  # so that no method's row mixes two of its forms
    for cell, _ in sweep.cells:
        kept.setdefault(cell.method, {}).update(defaults_kept_in(RunFolder(out / cell.folder)))
    for cell, raw in sweep.cells:
        raw, folder = raw | {"out": str(out / cell.folder)}, RunFolder(out / cell.folder)
        if not folder.has_progress() or folder.read_plan().first_format > 1:
            raw["method_args"] = kept[cell.method] | raw.get("method_args", {})
        try:
            requested.append(validate(raw))
            prepared = executor.prepare(requested[-1])
            check(plan := prepared.plan)
            if cell.searched and not plan.has_validation:
                raise InputError(
                    "a search chooses on the validation split, and there is none. "
                    "Raise `val-fraction`."
                )
            for key in _SPLIT_DEFAULTS.difference(raw):
                kind = key, bool(plan.settings.epsilon)  # noise has a split of its own anyway
                if defaulted.setdefault(kind, value := getattr(plan.settings, key)) != value:
                    raise InputError(
                        f"the methods differ in their default {dashed(key)} ({defaulted[kind]} "
                        f"and {value}), "
                        "so they would see different splits. Set it in the file."
                    )
            finished = check_resumable(plan, folder) and is_complete(plan, sound_summary(folder))
            if not (finished and folder.report_file.exists()):
                unfinished.append((cell, prepared.lightened()))
        except InputError as error:
            raise InputError(f"in the cell {cell.label}: {error}") from error
    warn(ignored_by_runs(flags or {}, requested))
    _announce_spending([prepared for _, prepared in unfinished])
    return unfinished


def _announce_spending(runs: list[Prepared]) -> None:
    plans = [one.plan for one in runs]
    spending = describe_total_spending([plan.settings for plan in plans])
    if not spending:
        return
    # A run that has begun has reserved its cost already.
    new = [plan for plan in plans if not RunFolder(Path(plan.settings.out)).begun_plan()]
    totals = require_room_for(new, latest=plans[-1])
    log.info("%s", spending)
    if totals:
        log.info("Added up as the sites do, they will bring %s.", listing(totals, most=30))
    if sites := plans[0].sites_with_noised_scores:
        log.info(
            "On %s, each run's scores spend its epsilon on the validation and test patients too, "
            "and %s.",
            listing(sites),
            validation_noise(plans[0]),
        )


def run_cells(
    sweep: Sweep,
    unfinished: list[tuple[Cell, Prepared]],
    out: Path,
    executor: Executor,
    begin: Callable[[Cell], OnRound | None] = lambda _: None,
) -> list[str]:
    """Run what `check_sweep` returned, write the tables, and return the cells that failed."""
    failed = []
    with exclusive(out):
        record = SweepRecord(
            name=sweep.name, baseline=sweep.baseline, cells=[cell for cell, _ in sweep.cells]
        )
        write_text(out / SWEEP_FILE, record.model_dump_json(indent=1) + "\n")
        done = len(sweep.cells) - len(unfinished)
        if done:
            log.info("%d of %d cells are finished already", done, len(sweep.cells))
        for number, (cell, prepared) in enumerate(unfinished, done + 1):
            log.info("cell %d/%d: %s", number, len(sweep.cells), cell.label)
            try:
                executor.run(prepared, begin(cell))
            except (RunError, InputError) as error:
                log.error("the cell %s failed: %s", cell.label, error)
                failed.append(cell.label)
        for warning in write_sweep_report(out):
            log.warning("%s", warning)
    return failed


def failure(failed: list[str], sweep: Sweep) -> RunError:
    labels = listing((f"({label})" for label in failed), most=4)
    return RunError(
        f"{len(failed)} of {len(sweep.cells)} cells failed: {labels}. "
        "The same command retries them."
    )
