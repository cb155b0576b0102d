"""Real sites' own code, with no network between them and the server."""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from local_sites import LocalSites
from safetensors.numpy import load_file
from samples import CLASSES, TINY, command, metrics, write_classes

import fl_sim
from fl_sim.runs.folder import RunFolder
from fl_sim.site.approvals import Approvals
from fl_sim.site.state import SiteState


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
        "fl_sim.site.storage.SiteStorage.evaluated",
        lambda storage, *_: 1 / (storage._name != "b"),
    )
    assert sites.train()["clients"]["b"]["accuracy"] is None
    assert sent("b")[-1]["kind"] == "finish"


def run_id(out="run"):
    return json.loads(Path(out, "run.json").read_text())["job"]["run_id"]


def export(site, *words):
    """What model.json says of its origin, and standard error."""
    out = Path(f"model-{len(list(Path().glob('model-*')))}")
    status, _, errors = command("export", site, "--out", out, *words)
    assert status == 0, errors
    about = json.loads((out / "model.json").read_text())
    assert all(warning in errors for warning in about["warnings"])
    assert f"round {about['round']} of the run {about['run']}" in errors
    return (about["run"], about["round"], about["finished"]), errors


def abort(sites, in_round, **settings):
    arguments = f"clients=a+b+c,round={in_round}"
    with pytest.raises(fl_sim.RunError):
        sites.train(method="faulty:Faulty", method_args=arguments, out="aborted", **settings)


def test_an_aborted_runs_model_is_marked_and_the_finished_runs_can_be_chosen(sites):
    sites.train()
    origin, errors = export("a")
    assert (origin, "warning: the run" in errors) == ((run_id(), 2, True), False)
    abort(sites, in_round=2)
    origin, errors = export("a")
    assert origin == (run_id("aborted"), 1, False)
    assert "has not seen finish" in errors
    assert f"{run_id()} (finished)" in errors
    origin, errors = export("a", "--run", run_id()[:8])
    assert (origin, "warning: the run" in errors) == ((run_id(), 2, True), False)
    assert "has not seen finish" in command("predict", "model-1", "data/a/bar/0.png")[2]
    status, _, errors = command("export", "a", "--run", "zz", "--out", "none")
    assert (status, run_id() in errors) == (2, True)


def test_an_earlier_runs_model_is_marked_when_the_latest_left_none(sites):
    sites.train()
    abort(sites, in_round=1)
    origin, errors = export("a")
    assert origin == (run_id(), 2, True)
    assert f"{run_id('aborted')} came after it" in errors


@pytest.mark.parametrize("absence", ["offline", "failed"])
def test_repeating_a_finished_run_brings_a_site_that_missed_the_end_up_to_date(
    sites, monkeypatch, absence
):
    def without_b_at_the_end(self, message_ids, pull=LocalSites.pull_messages):
        replies = pull(self, message_ids)
        if [entry["kind"] for entry in sent("b")].count("train") == 2:
            if absence == "offline":
                sites.online.discard("b")
            elif not Path("away").exists():
                next(Path("b/runs").glob("*/state-000002*")).rename("away")
        return replies

    with monkeypatch.context() as patch:
        patch.setattr(LocalSites, "pull_messages", without_b_at_the_end)
        assert "2 of 3 clients" in sites.train()["warnings"][0]
    origin, errors = export("b")
    assert (origin, "repeat the run's command" in errors) == ((run_id(), 1, False), True)

    sites.online.add("b")
    if absence == "failed":
        Path("away").rename(Path("b/runs", run_id(), "state-000002.safetensors"))
    summary = sites.train()
    assert (sent("b")[-1]["kind"], export("b")[0]) == ("finish", (run_id(), 2, True))
    simulated = fl_sim.run(**TINY, data="data", partition="domain", out="simulated")
    assert (summary["clients"], summary["clients_scored"]) == (simulated["clients"], 3)
    command("export", "simulated", "--client", "b", "--out", "expected")
    np.testing.assert_equal(*(load_file(f"{m}/model.safetensors") for m in ("model-1", "expected")))


def test_a_site_refuses_to_go_on_with_an_edited_method(sites, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "on_site", raising=False)
    Path("on_site.py").write_text("import fl_sim\nclass Own(fl_sim.Method): rate = 1")
    sites.train(method="on_site:Own", rounds=1)
    Path("on_site.py").write_text("import fl_sim\nclass Own(fl_sim.Method): rate = 22")
    del sys.modules["on_site"]
    with pytest.raises(fl_sim.InputError, match=r"cannot take part: .* has changed on this site"):
        sites.train(method="on_site:Own", rounds=2)
    assert "has changed" in command("export", "a", "--out", "model")[2]


@pytest.mark.parametrize("change", ["", "settings", "data"])
@pytest.mark.long
def test_a_run_that_is_stopped_in_its_first_round_keeps_its_id_and_approval(
    sites, monkeypatch, change
):
    monkeypatch.setattr("fl_sim.site.approvals.ANSWER_SECONDS", 0)
    sites.restrict("a", approve=True)
    approvals, asked = Approvals(SiteState(Path("a"))), []

    def train(**given):
        while True:
            try:
                return sites.train(**given)
            except fl_sim.RunError:
                asked.append(approvals.waiting()[0]["id"])
                approvals.answer(asked[-1], True)

    with (
        mock.patch("fl_sim.server.round.aggregate", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        train()
    first = RunFolder(Path("run")).read_plan().job.run_id
    if change == "data":
        Path("data/b/bar/0.png").unlink()
    assert train(seed=int(change == "settings"))["status"] == "completed"
    assert (RunFolder(Path("run")).read_plan().job.run_id == first) == (not change)
    assert len(asked) == 1 + bool(change)


def test_a_run_whose_losses_are_withheld_draws_no_empty_plot_of_them(tiny, monkeypatch):
    fl_sim.run(**tiny, method="linear-probe", partition="iid", epsilon=3)
    labels = []
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig",
        lambda figure, *_, **__: labels.extend(axes.get_ylabel() for axes in figure.axes),
    )
    command("report", "run")
    assert "accuracy, %" in labels and "training loss" not in labels


def test_a_server_cannot_choose_what_a_site_reads(sites, monkeypatch):
    from fl_sim.protocol.job import Job

    monkeypatch.setattr(Job, "portable", lambda job: job)
    summary = sites.train(exclude="bar", columns="label=folder2")
    assert list(summary["overall"]["per_class"]) == list(CLASSES)
