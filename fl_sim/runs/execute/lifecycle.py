"""The lifecycle of a run, from locking its folder to writing its report."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from fl_sim.io.locks import exclusive
from fl_sim.models.factory import preprocessing
from fl_sim.privacy.statement import guarantee
from fl_sim.protocol.plan import Plan
from fl_sim.runs.execute.progress import OnRound, Progress
from fl_sim.runs.execute.resuming import check_resumable, is_complete, open_run
from fl_sim.runs.execute.tensorboard import tensorboard_callback
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.plan.planning import Prepared
from fl_sim.runs.results.printing import describe_overall
from fl_sim.runs.results.summary import unfinished_summary
from fl_sim.tasks.registry import task_for
from fl_sim.utils.errors import MachineError
from fl_sim.utils.terminal import show_notes, warn

log = logging.getLogger("fl_sim")

Reporter = Callable[[RunFolder], None]


def execute_run(
    prepared: Prepared,
    run_rounds: Callable[[RunFolder, Progress], object],
    report: Reporter,
    on_round: OnRound | None = None,
) -> dict[str, Any]:
    """Lock and open the run folder, call `run_rounds`, write the report, and return the summary."""
    folder = RunFolder(Path(prepared.plan.settings.out))
    if not folder.plan_file.exists():
        check_resumable(prepared.plan, folder)  # before the lock file lands in somebody's folder
    with exclusive(folder.path), ExitStack() as stack:
        caches = {images.cache for data in prepared.data.values() for images in data.values()}
        for cache in caches:
            stack.enter_context(cache.in_use())
        plan = open_run(prepared, folder)
        callbacks = []
        if plan.settings.tensorboard:
            callbacks.append(stack.enter_context(tensorboard_callback(folder)))
        if on_round:
            callbacks.append(on_round)
        logged_warnings: tuple[str, ...] = ()
        if not is_complete(plan, folder.read_summary()):
            progress = Progress(plan, callbacks)
            _log_start(plan, folder, progress)
            logged_warnings = plan.warnings
            with _recording_failure(plan, folder, report):
                run_rounds(folder, progress)
        elif plan.settings.federation:  # a site may have missed the end
            run_rounds(folder, Progress(plan))
        report(folder)
    summary = folder.read_summary()
    _log_result(plan, summary, logged_warnings)
    return summary


def _log_start(plan: Plan, folder: RunFolder, progress: Progress) -> None:
    settings = plan.settings
    show_notes(plan.notes)
    warn(plan.warnings)
    if settings.weights:
        pixels = preprocessing(settings, plan.job.image_size)
        log.info(
            "weights %s: %d pixels, mean %s, std %s, %s",
            settings.weights,
            pixels.side,
            pixels.mean,
            pixels.std,
            pixels.interpolation,
        )
    if settings.epsilon:
        log.info("%s", guarantee(settings, plan.privacy_unit))
    progress.begin(len(folder.read_metrics()))
    if settings.federation:
        log.info("sites know this run as %s", plan.job.run_id)


def _log_result(plan: Plan, summary: dict[str, Any], logged_warnings: tuple[str, ...]) -> None:
    if summary["reported_round"] != summary["rounds"]:
        log.info("validation chose the models of round %d", summary["reported_round"])
    overall = describe_overall(summary, plan.settings)
    if overall:
        log.info("%s", overall)
    headline = task_for(plan.settings).headline
    if summary[headline.val_key] is not None:
        log.info("validation %s %s", headline.words, headline.text(summary[headline.val_key]))
    for warning in summary["warnings"]:
        if warning not in logged_warnings:
            log.warning("%s", warning)


@contextmanager
def _recording_failure(plan: Plan, folder: RunFolder, report: Reporter) -> Iterator[None]:
    """Write an error or an interruption to summary.json, and raise it again."""
    try:
        yield
    except BaseException as error:
        with suppress(MachineError):  # a full disk must not hide the error that it caused
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            folder.write_summary(unfinished_summary(plan, folder, status, str(error)))
            if status == "failed":
                report(folder)
        raise
