"""Takes prepared runs to their reports, on an engine that it keeps between them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from fl_sim.basics.errors import EngineError, InputError, MachineError, RunError, listing
from fl_sim.basics.kits import ServerKit
from fl_sim.config import RawSettings, Settings
from fl_sim.engines.base import Engine
from fl_sim.engines.federation import FederationEngine
from fl_sim.engines.inline import InlineEngine
from fl_sim.engines.ray import RayEngine, Resources
from fl_sim.engines.sizing import choose_resources
from fl_sim.experiments.run_report import write_run_report
from fl_sim.plan import Plan
from fl_sim.runs.agreement import plan_federation
from fl_sim.runs.folder import RunFolder, exclusive
from fl_sim.runs.planning import Prepared, plan_simulation, resolve
from fl_sim.runs.progress import Progress
from fl_sim.runs.resuming import check_resumable, is_complete, open_run
from fl_sim.runs.summary import unfinished

log = logging.getLogger("fl_sim")


def conduct(prepared: Prepared, play: Callable[[RunFolder, Progress], None]) -> dict[str, Any]:
    """Lock and open the run folder, have `play` run its rounds, and write how it ended."""
    folder = RunFolder(Path(prepared.plan.settings.out))
    if not folder.plan_file.exists():
        check_resumable(prepared.plan, folder)  # before the lock file lands in somebody's folder
    with exclusive(folder.path):
        plan = open_run(prepared.plan, prepared.data, prepared.initial, folder)
        settings, said = plan.settings, plan.warnings
        if not is_complete(plan, folder.read_summary()):
            for note in (*plan.warnings, *plan.notes):
                log.warning("%s", note)
            log.info(
                "%s on %s: %d clients, %s, into %s",
                settings.method,
                plan.device,
                len(plan.holdings),
                settings.model,
                folder.path,
            )
            if settings.federation:
                log.info("sites know this run as %s", plan.job.run_id)
            with _recording_failure(plan, folder):
                play(folder, Progress(plan, len(folder.read_metrics())))
        else:
            said = ()
            if settings.federation:  # a site may have missed the end
                play(folder, Progress(plan, plan.rounds))
        write_run_report(folder)
    summary = folder.read_summary()
    for warning in summary["warnings"]:
        if warning not in said:
            log.warning("%s", warning)
    return summary


@contextmanager
def _recording_failure(plan: Plan, folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        with suppress(MachineError):  # a full disk must not hide the error that it caused
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            folder.write_summary(unfinished(plan, folder, status, str(error)))
            if status == "failed":
                write_run_report(folder)
        raise


class Runner:
    def __init__(self, early: RayEngine | None = None) -> None:
        """`early` was started for the first run, before that could be planned."""
        self._early = early
        self._engine: Engine | None = None
        self._engine_key: object = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_engine()

    def prepare(self, raw: RawSettings) -> Prepared:
        settings = resolve(raw)
        if settings.method.startswith("__main__:") and (
            settings.engine == "ray" or settings.federation
        ):
            raise InputError(
                f"other processes cannot import {settings.method}. Move it to a module, "
                "or use the engine inline."
            )
        if not settings.federation:
            return plan_simulation(raw)
        (kit := ServerKit(Path(settings.federation))).require()
        log.info("asking the sites %s", listing(kit.sites()))
        return plan_federation(
            settings, kit.sites(), lambda kind, job: self._sites(settings).survey(kind, job)
        )

    def run(self, prepared: Prepared) -> dict[str, Any]:
        return conduct(prepared, lambda folder, progress: self._play(prepared, folder, progress))

    def _play(self, prepared: Prepared, folder: RunFolder, progress: Progress) -> None:
        restarts = prepared.plan.settings.restarts
        for attempt in range(restarts + 1):
            try:
                self._engine_for(prepared).run(folder, progress)
                return
            except EngineError as error:
                self._stop_engine()
                if attempt == restarts:
                    raise RunError(
                        f"{error}\nGave up after {restarts} restarts. The same command resumes."
                    ) from error
                log.warning("%s\nRestarting the engine (%d of %d).", error, attempt + 1, restarts)
            except BaseException as error:
                if not isinstance(error, RunError):
                    self._stop_engine()  # it must not write on once the folder's lock is released
                raise

    def _engine_for(self, prepared: Prepared) -> Engine:
        plan = prepared.plan
        if plan.settings.federation:
            return self._sites(plan.settings)
        if plan.settings.engine == "inline":
            return self._reuse_or_start("inline", InlineEngine)
        resources = choose_resources(plan, prepared.data)
        return self._reuse_or_start(resources, lambda: self._ray(resources))

    def _ray(self, resources: Resources) -> RayEngine:
        engine, self._early = self._early or RayEngine(resources.cluster), None
        engine.resources = resources
        return engine

    def _sites(self, settings: Settings) -> FederationEngine:
        kit = ServerKit(Path(settings.federation))
        engine = self._reuse_or_start(
            kit.path, lambda: FederationEngine(kit, settings.site_timeout)
        )
        assert isinstance(engine, FederationEngine)
        return engine

    def _reuse_or_start(self, key: object, start: Callable[[], Engine]) -> Engine:
        if self._engine is None or self._engine_key != key:
            self._stop_engine()
            self._engine, self._engine_key = start(), key
        return self._engine

    def _stop_engine(self) -> None:
        if self._engine:
            self._engine.close()
        self._engine = None
