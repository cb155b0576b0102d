"""The server's and the sites' own code, in one process, without Flower's network between them."""

import json
from pathlib import Path

import pytest
from samples import TINY, metrics, write_classes, write_domains

import fl_sim
from fl_sim.basics.files import write_json
from fl_sim.basics.kits import SITE_STATE_VARIABLE
from fl_sim.config import normalize
from fl_sim.engines.inline import InlineGrid
from fl_sim.experiments.runner import conduct
from fl_sim.models.devices import borrowed_process
from fl_sim.runs.agreement import plan_federation
from fl_sim.runs.planning import resolve
from fl_sim.strategies.rosters import SiteRoster
from fl_sim.strategies.rounds import CheckpointedStrategy
from fl_sim.strategies.surveys import survey_sites

NODES = {"a": 11, "b": 12, "c": 13}


class Sites(InlineGrid):
    def __init__(self, monkeypatch):
        super().__init__()
        self.monkeypatch, self.online = monkeypatch, set(NODES)
        for site in NODES:
            self.point(site, Path("data", site))

    def point(self, site, data):
        about = {"name": site, "kit": "", "imports": "", "settings": {"data": str(data.absolute())}}
        write_json(Path(site, "site.json"), {"format": 1, **about})

    def get_node_ids(self):
        return [NODES[site] for site in self.online]

    def pull_messages(self, message_ids):
        replies = []
        for identifier in message_ids:
            node = self._waiting[identifier].metadata.dst_node_id
            self.monkeypatch.setenv(SITE_STATE_VARIABLE, next(s for s in NODES if NODES[s] == node))
            replies += super().pull_messages([identifier])
        return replies

    def train(self, provisioned=tuple(NODES), **settings):
        given = TINY | {"federation": "kit", "site_timeout": 0.01, "out": "run"} | settings
        roster = SiteRoster(NODES)
        with borrowed_process():
            prepared = plan_federation(
                resolve(normalize(given, Path.cwd())),
                list(provisioned),
                lambda kind, job: survey_sites(self, roster, kind, job),
            )
            return conduct(
                prepared, lambda folder, _: CheckpointedStrategy(folder, roster).resume(self)
            )


@pytest.fixture
def sites(monkeypatch):
    write_domains(Path("data"), NODES)
    return Sites(monkeypatch)


def sent(site):
    return [json.loads(line) for line in Path(site, "sent.jsonl").read_text().splitlines()]


def test_a_run_resumes_without_a_site_that_was_lost_and_revoked(sites):
    sites.train(rounds=1)
    sites.online.remove("c")
    summary = sites.train(["a", "b", "newcomer"], rounds=2)
    assert [record["trained"] for record in metrics("run")] == [["a", "b", "c"], ["a", "b"]]
    assert summary["left_out"] == [{"round": 2, "client": "c", "reason": "it is offline"}]


def test_a_site_whose_images_changed_cannot_resume(sites):
    sites.train(rounds=1)
    Path("data/b/bar/0.png").unlink()
    with pytest.raises(fl_sim.InputError, match="images of b"):
        sites.train(rounds=2)


def test_a_class_of_one_site_alone_stops_the_run_until_it_is_listed(sites):
    write_classes(Path("data/b"), classes=["mole"])
    with pytest.raises(fl_sim.InputError, match="site 'b' has the class 'mole'"):
        sites.train()
    assert sites.train(classes="bar,dot,mole,ring")["status"] == "completed"


def test_the_names_in_an_error_about_the_data_stay_on_the_site(sites):
    Path("data/a/list.csv").write_text("path,label\nKari Nordmann.png,bar\n")
    sites.point("a", Path("data/a/list.csv"))
    with pytest.raises(fl_sim.InputError, match="site 'a' cannot take part") as raised:
        sites.train()
    assert "Nordmann" not in str(raised.value) + str(sent("a")[0]["report"])
    assert "Nordmann" in sent("a")[0]["not_sent"]


def test_a_site_that_failed_the_last_evaluation_still_hears_that_the_run_is_over(
    sites, monkeypatch
):
    monkeypatch.setattr(
        "fl_sim.clients.site_home.SiteHome.evaluated", lambda home, *_: 1 / (home._name != "b")
    )
    assert sites.train()["clients"]["b"]["accuracy"] is None
    assert sent("b")[-1]["kind"] == "finish"
