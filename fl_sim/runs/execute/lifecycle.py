"""One run in its folder, from taking the lock to the report."""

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
from fl_sim.runs.execute.tensorboard import watched_by_tensorboard
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.plan.planning import Prepared
from fl_sim.runs.results.printing import describe_overall
from fl_sim.runs.results.summary import unfinished
from fl_sim.tasks.registry import task_for
from fl_sim.utils.errors import MachineError

log = logging.getLogger("fl_sim")

Reporter = Callable[[RunFolder], None]


def execute_run(
    prepared: Prepared,
    play: Callable[[RunFolder, Progress], object],
    report: Reporter,
    on_round: OnRound | None = None,
) -> dict[str, Any]:
    """Lock and open the run folder, have `play` run its rounds, and write how it ended."""
    folder = RunFolder(Path(prepared.plan.settings.out))
    if not folder.plan_file.exists():
        check_resumable(prepared.plan, folder)  # before the lock file lands in somebody's folder
    with exclusive(folder.path), ExitStack() as stack:
        for cache in {one.cache for data in prepared.data.values() for one in data.values()}:
            stack.enter_context(cache.in_use())
        plan = open_run(prepared, folder)
        settings, said = plan.settings, plan.warnings
        watchers = [on_round] if on_round else []
        if settings.tensorboard:
            watchers.insert(0, stack.enter_context(watched_by_tensorboard(folder)))
        if not is_complete(plan, folder.read_summary()):
            for note in (*plan.warnings, *plan.notes):
                log.warning("%s", note)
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
            progress = Progress(plan, watchers)
            progress.begin(len(folder.read_metrics()))
            if settings.federation:
                log.info("sites know this run as %s", plan.job.run_id)
            with _recording_failure(plan, folder, report):
                play(folder, progress)
        else:
            said = ()
            if settings.federation:  # a site may have missed the end
                play(folder, Progress(plan))
        report(folder)
    summary = folder.read_summary()
    if summary["reported_round"] != summary["rounds"]:
        log.info("validation chose the models of round %d", summary["reported_round"])
    if overall := describe_overall(summary, settings):
        log.info("%s", overall)
    headline = task_for(settings).headline
    if summary[headline.val_key] is not None:
        log.info("validation %s %s", headline.words, headline.text(summary[headline.val_key]))
    for warning in summary["warnings"]:
        if warning not in said:
            log.warning("%s", warning)
    return summary


@contextmanager
def _recording_failure(plan: Plan, folder: RunFolder, report: Reporter) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        with suppress(MachineError):  # a full disk must not hide the error that it caused
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            folder.write_summary(unfinished(plan, folder, status, str(error)))
            if status == "failed":
                report(folder)
        raise
