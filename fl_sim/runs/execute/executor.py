"""The executor, which plans and runs one run after another on the same engine."""

import logging
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fl_sim.deployment.engine import SitesEngine
from fl_sim.deployment.kits import ServerKit
from fl_sim.engines.base import Engine, EngineSlot
from fl_sim.engines.cluster import cluster_nodes
from fl_sim.engines.inline import InlineEngine
from fl_sim.engines.ray import RayEngine, Resources, cluster_address
from fl_sim.engines.sizing import choose_resources, cluster_device, cluster_resources, gpu_workload
from fl_sim.io.files import write_text
from fl_sim.io.tensors import Tensors, load_transient, save_transient
from fl_sim.models import own_network
from fl_sim.models.naming import is_own
from fl_sim.protocol.job import Job
from fl_sim.protocol.messages import SiteInfo
from fl_sim.protocol.queries import Query
from fl_sim.runs.execute.lifecycle import Reporter, execute_run
from fl_sim.runs.execute.progress import OnRound, Progress
from fl_sim.runs.execute.requests import handle_request
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.plan.defaults import resolve
from fl_sim.runs.plan.on_sites import plan_on_sites
from fl_sim.runs.plan.planning import Prepared, plan_simulation
from fl_sim.settings.fields import Settings
from fl_sim.utils.errors import EngineError, InputError, MachineError, RunError, listing

log = logging.getLogger("fl_sim")


class Executor:
    """Plans and executes runs. It keeps its engine between them, and restarts one that fails."""

    def __init__(self, slot: EngineSlot, report: Reporter) -> None:
        self._slot = slot
        self._report = report
        self._cluster_nodes = cache(cluster_nodes)
        self._measured: tuple[str, Resources] | None = None

    def prepare(self, given: Settings, sites: Sequence[str] = ()) -> Prepared:
        """Plan a run, without writing its folder. `sites` chooses among a federation's."""
        settings = resolve(given)
        if settings.engine == "ray" or settings.federation:
            _require_importable_code(settings)
        address = cluster_address(settings)
        if address:
            return self._plan_on_cluster(settings, address)
        if not settings.federation:
            return plan_simulation(settings)
        kit = ServerKit(Path(settings.federation))
        kit.require()
        asked = list(sites) or kit.sites()
        log.info("asking the sites %s", listing(asked))
        return plan_on_sites(settings, asked, self._query_sites)

    def run(self, prepared: Prepared, on_round: OnRound | None = None) -> dict[str, Any]:
        """Run or resume a prepared run, and return its summary."""
        run_rounds = partial(self._run_with_restarts, prepared)
        return execute_run(prepared, run_rounds, self._report, on_round)

    def _plan_on_cluster(self, settings: Settings, address: str) -> Prepared:
        nodes = self._cluster_nodes(address)
        device = cluster_device(settings, nodes)
        prepared = plan_simulation(settings.model_copy(update={"ray_address": address}))
        plan = prepared.plan.model_copy(update={"device": device})
        cluster_resources(plan, nodes)  # it raises if the run does not fit
        return replace(prepared, plan=plan)

    def put_query(self, kind: str, job: Job, query: Query, tensors: Tensors) -> dict[str, SiteInfo]:
        """Put a query that belongs to no run to the job's sites, or by default to all."""
        kit = ServerKit(Path(job.settings.federation))
        kit.require()
        if not kit.sites():
            raise InputError(f"{kit.path} has no site. Add one with `fl-sim provision`.")
        sites = job.clients or tuple(kit.sites())
        log.info("asking the sites %s", listing(sites))
        job = job.model_copy(update={"clients": sites, "run_id": uuid.uuid4().hex})
        with TemporaryDirectory() as folder:  # the ServerApp is another process on this machine
            file = Path(folder, "models.safetensors")
            save_transient(file, tensors)
            return self._query_sites(
                kind, job, query=query.model_dump(mode="json"), tensors=str(file)
            )

    def fetch_model(self, job: Job, site: str) -> Tensors:
        """Get the weights that a real site has trained alone in the job's run."""
        asking = job.model_copy(update={"clients": (site,), "run_id": uuid.uuid4().hex})
        with TemporaryDirectory() as folder:
            file = Path(folder, "model.safetensors")
            request = {
                "model of": job.run_id,
                "job": asking.model_dump(mode="json"),
                "sites": [site],
            }
            self._sites_engine(job.settings).ask(request | {"tensors": str(file)}, lambda _: None)
            return {name: tensor.copy() for name, tensor in load_transient(file).items()}

    def _query_sites(self, kind: str, job: Job, **more: object) -> dict[str, SiteInfo]:
        request = {"survey": kind, "job": job.model_dump(mode="json"), "sites": job.clients, **more}
        replies = self._sites_engine(job.settings).ask(request, lambda _: None)
        return {site: SiteInfo.model_validate(reply) for site, reply in replies.items()}

    def _run_with_restarts(self, prepared: Prepared, folder: RunFolder, progress: Progress) -> None:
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
                    self._slot.close()  # it must not write after the folder's lock is released
                raise

    def _attempt(self, prepared: Prepared, folder: RunFolder, progress: Progress) -> None:
        engine = self._engine_for(prepared)
        try:
            job = folder.read_plan().job
            request = {"run": str(folder.path), "id": job.run_id, "sites": job.clients}
            engine.ask(request, progress.show)
        except RunError:
            with suppress(MachineError):
                text = engine.log_text()
                if text:
                    write_text(folder.path / "engine.log", text)
            raise

    def _engine_for(self, prepared: Prepared) -> Engine:
        settings = prepared.plan.settings
        if settings.federation:
            return self._sites_engine(settings)
        if settings.engine == "inline":
            return self._slot.engine(
                lambda current: isinstance(current, InlineEngine),
                lambda: InlineEngine(handle_request),
            )
        address = cluster_address(settings)
        if address:
            resources = cluster_resources(prepared.plan, self._cluster_nodes(address))
        else:
            resources = self._local_resources(prepared)
        return self._slot.engine(
            lambda current: isinstance(current, RayEngine) and current.takes(resources),
            lambda: RayEngine(resources.cluster, resources),
        )

    def _local_resources(self, prepared: Prepared) -> Resources:
        """Size this machine's workers. A GPU is measured only while no worker holds its memory."""
        plan = prepared.plan
        if plan.device != "cuda":
            return choose_resources(plan, prepared.data)
        workload = gpu_workload(plan)
        if self._measured is None or self._measured[0] != workload:
            if self._measured:  # the last run's workers would spoil the measurement
                self._slot.close()
            self._measured = workload, choose_resources(plan, prepared.data)
        return self._measured[1]

    def _sites_engine(self, settings: Settings) -> Engine:
        kit = ServerKit(Path(settings.federation))
        return self._slot.engine(
            lambda current: isinstance(current, SitesEngine) and current.kit == kit,
            lambda: SitesEngine(kit, settings.site_timeout),
        )


def _require_importable_code(settings: Settings) -> None:
    """Refuse a method, an aggregator or a network that exists only in this process."""
    names = [
        settings.method,
        settings.aggregator,
        settings.client_sampler,
        settings.own_augmentation,
    ]
    local_names = [name for name in names if name.startswith("__main__:")]
    if is_own(settings.model) and not own_network.is_importable(settings.model):
        local_names.append(settings.model)
    if local_names:
        raise InputError(
            f"other processes cannot import {local_names[0]}. Move it to a module, "
            "or use the engine inline."
        )
