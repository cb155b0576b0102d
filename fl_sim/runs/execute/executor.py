"""Plans runs and takes them to their reports, on an engine that it keeps between them."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from fl_sim.deployment.engine import SitesEngine
from fl_sim.deployment.kits import ServerKit
from fl_sim.engines.base import Engine, EngineSlot
from fl_sim.engines.cluster import cluster_nodes
from fl_sim.engines.inline import InlineEngine
from fl_sim.engines.ray import RayEngine, cluster_address
from fl_sim.engines.sizing import choose_resources, cluster_device, cluster_resources
from fl_sim.io.files import write_text
from fl_sim.models import own_network
from fl_sim.models.naming import is_own
from fl_sim.protocol.job import Job
from fl_sim.protocol.messages import SiteInfo
from fl_sim.runs.execute.lifecycle import Reporter, execute_run
from fl_sim.runs.execute.progress import OnRound, Progress
from fl_sim.runs.execute.requests import answer
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.plan.defaults import resolve
from fl_sim.runs.plan.on_sites import plan_on_sites
from fl_sim.runs.plan.planning import Prepared, plan_simulation
from fl_sim.settings.fields import Settings
from fl_sim.utils.errors import EngineError, InputError, MachineError, RunError, listing

log = logging.getLogger("fl_sim")


class Executor:
    def __init__(self, slot: EngineSlot, report: Reporter) -> None:
        self._slot, self._report = slot, report
        self._cluster_nodes = cache(cluster_nodes)

    def prepare(self, given: Settings) -> Prepared:
        settings = resolve(given)
        here_only = [n for n in (settings.method, settings.aggregator) if n.startswith("__main__:")]
        if is_own(settings.model) and not own_network.is_importable(settings.model):
            here_only.append(settings.model)
        for name in here_only:
            if settings.engine == "ray" or settings.federation:
                raise InputError(
                    f"other processes cannot import {name}. Move it to a module, "
                    "or use the engine inline."
                )
        if address := cluster_address(settings):
            return self._plan_on_cluster(settings, address)
        if not settings.federation:
            return plan_simulation(settings)
        (kit := ServerKit(Path(settings.federation))).require()
        log.info("asking the sites %s", listing(kit.sites()))
        return plan_on_sites(settings, kit.sites(), self._survey)

    def run(self, prepared: Prepared, on_round: OnRound | None = None) -> dict[str, Any]:
        return execute_run(prepared, partial(self._play, prepared), self._report, on_round)

    def _plan_on_cluster(self, settings: Settings, address: str) -> Prepared:
        device = cluster_device(settings, nodes := self._cluster_nodes(address))
        prepared = plan_simulation(settings.model_copy(update={"ray_address": address}))
        cluster_resources(plan := prepared.plan.model_copy(update={"device": device}), nodes)
        return replace(prepared, plan=plan)

    def _survey(self, kind: str, job: Job) -> dict[str, SiteInfo]:
        request = {"survey": kind, "job": job.model_dump(mode="json"), "sites": job.clients}
        answers = self._sites(job.settings).ask(request, lambda _: None)
        return {site: SiteInfo.model_validate(one) for site, one in answers.items()}

    def _play(self, prepared: Prepared, folder: RunFolder, progress: Progress) -> None:
        restarts = prepared.plan.settings.restarts
        for attempt in range(restarts + 1):
            try:
                self._attempt(prepared, folder, progress)
                return
            except EngineError as error:
                self._slot.close()
                if attempt == restarts:
                    raise RunError(
                        f"{error}\nGave up after {restarts} restarts. The same command resumes."
                    ) from error
                log.warning("%s\nRestarting the engine (%d of %d).", error, attempt + 1, restarts)
            except BaseException as error:
                if not isinstance(error, RunError):
                    self._slot.close()  # it must not write on once the folder's lock is released
                raise

    def _attempt(self, prepared: Prepared, folder: RunFolder, progress: Progress) -> None:
        engine = self._engine_for(prepared)
        try:
            job = folder.read_plan().job
            request = {"run": str(folder.path), "id": job.run_id, "sites": job.clients}
            engine.ask(request, progress.show)
        except RunError:
            with suppress(MachineError):
                if text := engine.log_text():
                    write_text(folder.path / "engine.log", text)
            raise

    def _engine_for(self, prepared: Prepared) -> Engine:
        settings = prepared.plan.settings
        if settings.federation:
            return self._sites(settings)
        if settings.engine == "inline":
            return self._slot.engine(
                lambda held: isinstance(held, InlineEngine), lambda: InlineEngine(answer)
            )
        resources = (
            cluster_resources(prepared.plan, self._cluster_nodes(address))
            if (address := cluster_address(settings))
            else choose_resources(prepared.plan, prepared.data)
        )
        return self._slot.engine(
            lambda held: isinstance(held, RayEngine) and held.takes(resources),
            lambda: RayEngine(resources.cluster, resources),
        )

    def _sites(self, settings: Settings) -> Engine:
        kit = ServerKit(Path(settings.federation))
        return self._slot.engine(
            lambda held: isinstance(held, SitesEngine) and held.kit == kit,
            lambda: SitesEngine(kit, settings.site_timeout),
        )
