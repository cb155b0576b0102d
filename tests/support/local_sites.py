"""The server's and the sites' own code, in one process, without Flower's network between them."""

import json
import uuid
from functools import partial
from pathlib import Path

from samples import TINY, command, resolved

from fl_sim.deployment.kits import ServerKit
from fl_sim.engines.base import EngineSlot
from fl_sim.engines.inline import InlineGrid
from fl_sim.models.devices import preserve_torch_state
from fl_sim.runs.execute.executor import Executor
from fl_sim.runs.execute.lifecycle import execute_run
from fl_sim.runs.execute.requests import handle_request
from fl_sim.runs.execute.round_loop import run_rounds
from fl_sim.runs.folder import RunFolder
from fl_sim.runs.plan.on_sites import plan_on_sites
from fl_sim.server.site_queries import put_query, query_sites
from fl_sim.server.transports import SiteTransport
from fl_sim.site import provenance
from fl_sim.site.policy import read_policy
from fl_sim.site.state import SITE_STATE_VARIABLE, SiteState

NODES = {"a": 11, "b": 12, "c": 13}


class LocalSites(InlineGrid):
    def __init__(self, monkeypatch):
        super().__init__()
        self.monkeypatch, self.online = monkeypatch, set(NODES)
        for site in NODES:
            self.point(site, Path("data", site))
        monkeypatch.setattr("fl_sim.launcher.put_query", self.put_query)

    def put_query(self, kind, job, query, tensors):
        job = job.model_copy(update={"clients": tuple(NODES), "run_id": uuid.uuid4().hex})
        with preserve_torch_state():
            return put_query(SiteTransport(self, NODES), kind, job, query, tensors)

    def serve_launcher(self):
        """Take the place of a server's kit and engine, for `fl_sim.compare` and its like."""
        self.monkeypatch.setattr(ServerKit, "require", lambda _: None)
        self.monkeypatch.setattr(ServerKit, "sites", lambda _: list(NODES))
        self.monkeypatch.setattr(Executor, "_sites_engine", lambda *_: self)
        self.monkeypatch.setattr(
            "fl_sim.runs.execute.requests._sites",
            lambda _, request: SiteTransport(self, request["nodes"]),
        )

    def ask(self, request, on_commit):
        nodes = {site: NODES[site] for site in request["sites"]}
        with preserve_torch_state():
            return handle_request(self, request | {"nodes": nodes}, on_commit)

    def log_text(self):
        return ""

    def executor(self):
        return Executor(EngineSlot(), lambda _: None)

    def job_of(self, out):
        return RunFolder(Path(out)).read_plan().job

    def point(self, site, data, settings=(), **policy):
        own = {"data": str(data.absolute()), **dict(settings)}
        state = SiteState(Path(site))
        state.set_up(site, Path.cwd(), own, read_policy(policy))
        Path(site, "keys/split.key").write_text(site * 32)  # or the tests' splits would vary
        provenance.accept(state)

    def restrict(self, site, **policy):
        self.point(site, Path("data", site), **policy)

    def get_node_ids(self):
        return [NODES[site] for site in self.online]

    def pull_messages(self, message_ids):
        replies = []
        for identifier in message_ids:
            node = self._waiting[identifier].metadata.dst_node_id
            with self.monkeypatch.context() as patch:
                patch.setenv(SITE_STATE_VARIABLE, next(s for s in NODES if NODES[s] == node))
                replies += super().pull_messages([identifier])
        return replies

    def prepare(self, provisioned=tuple(NODES), **settings):
        given = TINY | {"federation": "kit", "site_timeout": 0.01, "out": "run"} | settings
        ask = partial(query_sites, SiteTransport(self, NODES))
        with preserve_torch_state():
            return plan_on_sites(resolved(given), list(provisioned), ask)

    def train(self, provisioned=tuple(NODES), on_round=None, **settings):
        return self.play(self.prepare(provisioned, **settings), on_round)

    def play(self, prepared, on_round=None):
        transport = SiteTransport(self, NODES)
        with preserve_torch_state():
            return execute_run(
                prepared, lambda folder, _: run_rounds(folder, transport, on_round), lambda _: None
            )


def entries(site, kind="train"):
    lines = SiteState(Path(site)).sent_file.read_text().splitlines()
    return [entry for entry in map(json.loads, lines) if entry["kind"] == kind]


def fingerprints(names="abc"):
    return [command("pin", name)[1].split()[3] for name in names]


def altering_instructions(monkeypatch, change):
    def instruction(transport, job, real=SiteTransport.instruction, **fields):
        made = real(transport, job, **fields)
        return made.model_copy(update=change(made) if made.kind == "train" else {})

    monkeypatch.setattr(SiteTransport, "instruction", instruction)
