"""Checking and running a sweep's cells, in the folder that records them."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic import TypeAdapter

from fl_sim import compat
from fl_sim.io.files import PARTIAL_SUFFIX, holds_other_things, write_text
from fl_sim.io.locks import LOCK_NAME, exclusive
from fl_sim.privacy.statement import describe_total_spending
from fl_sim.protocol.plan import Plan
from fl_sim.runs.execute.executor import Executor
from fl_sim.runs.execute.progress import OnRound
from fl_sim.runs.execute.resuming import AnotherRunError, check_resumable, is_complete
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.plan.defaults import former_defaults_in
from fl_sim.runs.plan.planning import Prepared
from fl_sim.runs.plan.site_limits import require_room_for, validation_noise
from fl_sim.runs.results.summary import load_summary
from fl_sim.settings.fields import RawSettings, Settings, validate
from fl_sim.settings.ignored import ignored_by_runs
from fl_sim.settings.spelling import dashed
from fl_sim.studies.sweep import redo as redoing
from fl_sim.studies.sweep.grid import Cell, Sweep
from fl_sim.studies.sweep.report import write_sweep_report
from fl_sim.studies.sweep.results import SWEEP_FILE, SweepRecord
from fl_sim.tasks.registry import task_for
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
    redo: bool | None = None,
) -> list[tuple[Cell, Prepared]]:
    """Plan every cell, and return those that are still to be run. Warn of ignored `flags`.

    With `redo`, they include the cells whose code, settings or data have changed. It is None for a
    command that has no such flag.
    """
    ours = (LOCK_NAME, SWEEP_FILE + PARTIAL_SUFFIX)
    if not (out / SWEEP_FILE).exists() and holds_other_things(out, ours):
        raise InputError(f"{out} exists and is not a sweep folder. Choose another `out`.")
    unfinished, requested = [], []
    split_defaults: dict[tuple[str, bool], object] = {}
    for cell, raw in _with_folders(sweep, out):
        folder = RunFolder(out / cell.folder)
        try:
            requested.append(validate(raw))
            _require_same_metrics(requested[0], requested[-1])
            prepared = executor.prepare(requested[-1])
            plan = prepared.plan
            check(plan)
            if cell.searched and not plan.has_validation:
                raise InputError(
                    "a search chooses on the validation split, and there is none. "
                    "Raise `val-fraction`."
                )
            _require_same_split(plan, raw, split_defaults)
            if _must_be_redone(plan, folder, redo):
                beside = validate(raw | {"out": str(redoing.new_folder(folder.path))})
                unfinished.append((cell, executor.prepare(beside).without_weights()))
            elif not _is_finished(plan, folder):
                unfinished.append((cell, prepared.without_weights()))
        except InputError as error:
            raise InputError(f"in the cell {cell.label}: {error}") from error
    warn(ignored_by_runs(flags or {}, requested))
    _announce_spending([prepared for _, prepared in unfinished])
    return unfinished


def _must_be_redone(plan: Plan, folder: RunFolder, redo: bool | None) -> bool:
    if redoing.is_being_replaced(folder.path):
        return True
    try:
        check_resumable(plan, folder)
    except AnotherRunError as error:
        if redo:
            return True
        if redo is None:
            raise
        raise InputError(f"{error} To run the changed cells again, add --redo.") from error
    return False


def _is_finished(plan: Plan, folder: RunFolder) -> bool:
    if not (folder.plan_file.exists() and folder.has_progress()):
        return False
    has_outputs = folder.report_file.exists() or not plan.settings.report
    return is_complete(plan, load_summary(folder)) and has_outputs


def _run_cell(
    prepared: Prepared, folder: Path, executor: Executor, on_round: OnRound | None
) -> None:
    """Run a cell in its folder or, if it was planned in another, replace that folder afterwards."""
    planned = RunFolder(Path(prepared.plan.settings.out))
    if planned.path.name == folder.name:
        executor.run(prepared, on_round)
        return
    try:
        check_resumable(prepared.plan, planned)
    except AnotherRunError:
        redoing.discard_attempt(folder)
    try:
        executor.run(prepared, on_round)
    except RunError as error:
        raise RunError(f"{error}\nThe tables keep its earlier results, as outdated.") from error
    redoing.replace_results(folder)


def _with_folders(sweep: Sweep, out: Path) -> Iterator[tuple[Cell, RawSettings]]:
    """Give each cell its folder, and any former defaults that its method's other cells keep.

    Without those, a row would mix two forms of one method.
    """
    former: dict[str, RawSettings] = {}
    for cell, _ in sweep.cells:
        former.setdefault(cell.method, {}).update(former_defaults_in(RunFolder(out / cell.folder)))
    for cell, given in sweep.cells:
        folder = RunFolder(out / cell.folder)
        raw: RawSettings = given | {"out": str(folder.path)}
        if not (folder.has_progress() and compat.began_in_format_1(folder.read_plan())):
            raw["method_args"] = former[cell.method] | raw.get("method_args", {})
        yield cell, raw


def _require_same_metrics(first: Settings, settings: Settings) -> None:
    if task_for(settings).metrics != task_for(first).metrics:
        raise InputError(
            f"the tasks {first.task} and {settings.task} have different metrics, so they cannot "
            "share a table. Give each its own sweep."
        )


def _require_same_split(plan: Plan, raw: RawSettings, seen: dict[tuple[str, bool], object]) -> None:
    """Refuse a default that gives this cell another split. `seen` collects the earlier cells'."""
    for key in _SPLIT_DEFAULTS.difference(raw):
        value = getattr(plan.settings, key)
        is_private = plan.settings.splits_by_hash  # such runs have a split of their own anyway
        first = seen.setdefault((key, is_private), value)
        if first != value:
            raise InputError(
                f"the methods differ in their default {dashed(key)} ({first} and {value}), "
                "so they would see different splits. Set it in the file."
            )


def _announce_spending(runs: list[Prepared]) -> None:
    """Say how much privacy the runs will spend, and refuse them if a site cannot afford it."""
    plans = [prepared.plan for prepared in runs]
    spending = describe_total_spending([plan.settings for plan in plans])
    if not spending:
        return
    # A run that has begun has reserved its cost already.
    new = [plan for plan in plans if not RunFolder(Path(plan.settings.out)).resumable_plan()]
    totals = require_room_for(new, latest=plans[-1])
    log.info("%s", spending)
    if totals:
        log.info("Added up as the sites do, they will bring %s.", listing(totals, most=30))
    sites = plans[0].sites_with_noised_scores
    if sites:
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
        _mark_outdated_cells(sweep, unfinished, out)
        done = len(sweep.cells) - len(unfinished)
        if done:
            log.info("%d of %d cells are finished already", done, len(sweep.cells))
        for number, (cell, prepared) in enumerate(unfinished, done + 1):
            log.info("cell %d/%d: %s", number, len(sweep.cells), cell.label)
            try:
                _run_cell(prepared, out / cell.folder, executor, begin(cell))
            except (RunError, InputError) as error:
                log.error("the cell %s failed: %s", cell.label, error)
                failed.append(cell.label)
        for warning in write_sweep_report(out, with_page=wants_pages(sweep)):
            log.warning("%s", warning)
    return failed


def _mark_outdated_cells(sweep: Sweep, unfinished: list[tuple[Cell, Prepared]], out: Path) -> None:
    """Mark them all first, so that a redo that stops halfway cannot mix old and new unnoticed."""
    planned = {Path(prepared.plan.settings.out).name for _, prepared in unfinished}
    for cell, _ in sweep.cells:
        folder = out / cell.folder
        redoing.mark_outdated(folder, redoing.new_folder(folder).name in planned)


def wants_pages(sweep: Sweep) -> bool:
    switch = TypeAdapter(bool)
    return any(switch.validate_python(raw.get("report", True)) for _, raw in sweep.cells)


def failure(failed: list[str], sweep: Sweep) -> RunError:
    """Make the error that ends a sweep in which some cells failed."""
    labels = listing((f"({label})" for label in failed), most=4)
    return RunError(
        f"{len(failed)} of {len(sweep.cells)} cells failed: {labels}. "
        "The same command retries them."
    )
