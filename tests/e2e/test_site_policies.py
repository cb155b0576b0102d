"""What a site accepts, what it asks a person about, and what it keeps back."""

import json
import os
import pty
import select
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from local_sites import LocalSites
from processes import wait_for
from samples import TINY, TINY_A2XP, command, outcome, write_classes, write_tiny_weights

import fl_sim
from fl_sim.site.approval_prompts import ApprovalPrompter, ask_at_terminal
from fl_sim.site.approvals import Approvals
from fl_sim.site.state import SiteState


def sent(site):
    return SiteState(Path(site)).sent_file.read_text().splitlines()


def refusal(sites, **settings):
    with pytest.raises(fl_sim.InputError) as raised:
        sites.train(**settings)
    return str(raised.value)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr("fl_sim.site.approvals.ANSWER_SECONDS", 0.01)


def test_a_method_outside_the_policy_is_refused_with_nothing_sent(sites):
    sites.restrict("b", methods=["fedavg", "fedrep"])
    assert refusal(sites) == (
        "site 'b' cannot take part: the site's policy does not accept the method fedperfix. "
        "It accepts fedavg, fedrep."
    )
    (entry,) = map(json.loads, sent("b"))
    assert (set(entry["report"]), entry["tensors"]) == ({"client", "error"}, {})
    assert sites.train(method="fedrep")["clients_scored"] == 3


def test_a_module_outside_the_policy_is_never_imported(sites, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("eager.py").write_text(
        "import fl_sim\nopen('imported', 'a').write('x')\nclass Own(fl_sim.Method): pass"
    )

    def with_the_module_forgotten(self, ids, pull=LocalSites.pull_messages):
        sys.modules.pop("eager", None)
        Path("imported").write_text("")
        return pull(self, ids)

    monkeypatch.setattr(LocalSites, "pull_messages", with_the_module_forgotten)
    for site in "abc":
        sites.restrict(site, methods=["eager:Other"])
    assert "does not accept the method eager:Own" in refusal(sites, method="eager:Own")
    assert Path("imported").read_text() == ""


def test_a_policy_also_holds_against_a_server_that_does_not_ask_first(sites, monkeypatch):
    def after_joining(self, ids, pull=LocalSites.pull_messages):
        replies = pull(self, ids)
        if len(sent("b")) == 2:
            sites.restrict("b", methods=[])
        return replies

    monkeypatch.setattr(LocalSites, "pull_messages", after_joining)
    assert "policy does not accept" in sites.train()["left_out"][0]["reason"]
    assert not any(json.loads(line)["tensors"] for line in sent("b"))


def test_weights_are_accepted_by_their_files_name(sites):
    Path("weights").mkdir()
    file = write_tiny_weights(Path("weights/ours.safetensors").absolute())
    sites.restrict("a", weights=["facebook/dinov2-small"])
    assert "does not accept the weights ours.safetensors" in refusal(sites, weights=file)
    sites.restrict("a", weights=["C:\\models\\ours.safetensors"])
    assert sites.train(weights=file)["clients_scored"] == 3


def test_no_site_calls_a_function_that_an_argument_names(sites, monkeypatch):
    monkeypatch.setattr(
        "fl_sim.runs.plan.on_sites.plan_job", lambda *_: None
    )  # as a hostile server
    given = TINY_A2XP | {"target": "", "method_args": {"embedder": "os:abort"}}
    assert "builds only timm's networks, not 'os:abort'" in refusal(sites, **given)


def test_min_count_withholds_the_tables_and_the_result_says_so(sites):
    sites.restrict("a", min_count=5)
    summary = sites.train()
    assert "sums" not in "".join(sent("a"))
    assert sum(map(sum, summary["overall"]["confusion"])) == 12  # six each from b and c
    assert [one["macro_f1"] is None for one in summary["clients"].values()] == [True, False, False]
    assert summary["clients_scored"] == 3
    assert any("(a), the site's policy (min-count = 5)" in one for one in summary["warnings"])
    for site in "bc":
        sites.restrict(site, min_count=5)
    assert sites.train(out="none")["overall"] is None
    assert [command("report", out)[0] for out in ("run", "none")] == [0, 0]


def test_min_count_refuses_a_small_split_and_a_rare_classes_statistics(sites):
    sites.restrict("a", min_count=7)
    assert "no count below 7, and its test split is smaller" in refusal(sites)
    assert "n_test" not in "".join(sent("a"))
    write_classes(Path("data/a"), each=2, classes=["mole"])
    sites.restrict("a", min_count=3)
    given = {"classes": "bar,dot,mole,ring", "val_fraction": 0}
    assert "closed-form head sends each class's count" in refusal(
        sites, method="closed-form", **given
    )
    assert sites.train(**given)["clients_scored"] == 3


def test_an_approval_is_for_one_run_and_nothing_leaves_before_it(sites):
    sites.restrict("a", approve=True)
    with pytest.raises(fl_sim.RunError, match="policy of a asks a person to approve"):
        sites.train()
    assert all(set(json.loads(e)["report"]) == {"client", "error", "undecided"} for e in sent("a"))
    (request,) = Approvals(SiteState(Path("a"))).waiting()
    status = command("status", "a")[1]
    assert "Would leave in each round: trained weights" in status and request["id"] in status
    assert command("approve", "a", "other")[0] == 2
    assert command("approve", "a", request["id"])[0] == 0
    assert sites.train()["clients_scored"] == 3
    assert sites.train()["clients_scored"] == 3  # the same run
    for another in ({"out": "again"}, {"rounds": 3}):
        with pytest.raises(fl_sim.RunError, match="approve"):
            sites.train(**another)
    command("approve", "a", request["id"], "--decline")
    assert "has declined" in refusal(sites, out="again")


@pytest.mark.parametrize(("approver", "joins"), [(lambda _: True, True), (lambda _: 1 / 0, False)])
def test_a_callback_decides_and_one_that_fails_declines(sites, monkeypatch, approver, joins):
    asker = ApprovalPrompter(SiteState(Path("a")), approver)

    def asking(self, ids, pull=LocalSites.pull_messages):
        replies = pull(self, ids)
        asker.prompt_for_new_requests()
        return replies

    monkeypatch.setattr(LocalSites, "pull_messages", asking)
    sites.restrict("a", approve=True)
    if joins:
        assert sites.train(site_timeout=60)["clients_scored"] == 3
    else:
        assert "has declined" in refusal(sites, site_timeout=60)


def test_an_unused_approval_is_listed_can_be_withdrawn_and_expires(sites, monkeypatch):
    def approved():
        with pytest.raises(fl_sim.RunError, match="approve"):
            sites.train()
        (request,) = Approvals(SiteState(Path("a"))).waiting()
        command("approve", "a", request["id"])
        assert f"not yet begun: {request['id']}" in command("status", "a")[1]
        return request["id"]

    sites.restrict("a", approve=True)
    assert command("approve", "a", approved(), "--decline")[0] == 0
    assert "has declined" in refusal(sites)
    os.utime(f"a/approvals/{approved()}.yes", (0, 0))
    with pytest.raises(fl_sim.RunError, match="approve"):
        sites.train()


def test_a_terminal_takes_only_what_is_typed_after_its_question(sites, monkeypatch, caplog):
    caplog.set_level("INFO", "fl_sim")
    sites.restrict("a", approve=True)
    with pytest.raises(fl_sim.RunError):
        sites.train()
    (request,) = Approvals(state := SiteState(Path("a"))).waiting()
    keys, terminal = pty.openpty()
    monkeypatch.setattr(os, "tcgetpgrp", lambda _: os.getpgrp())
    with open(terminal) as stdin, open(keys, "wb", 0) as keyboard, ThreadPoolExecutor() as pool:
        monkeypatch.setattr(sys, "stdin", stdin)
        keyboard.write(b"y\n")
        select.select([stdin], [], [])
        asked = pool.submit(ask_at_terminal, state, request)
        wait_for(lambda: "[y/n]" in caplog.text)
        keyboard.write(b"maybe\nno\n")
        assert asked.result(30) is False
        asked = pool.submit(ask_at_terminal, state, request)
        command("approve", "a", request["id"])
        assert asked.result(30) is None


def test_a_site_with_no_policy_announces_the_run(sites):
    sites.train(method="local")
    announcement = json.loads(sent("a")[1])["announcement"]
    assert "local on vit_mini" in announcement and "the sites a, b, c" in announcement
    assert "trained weights" not in announcement


@pytest.mark.parametrize("given", [{}, {"fraction": 0.67, "method": "fedrep"}, {"eval_every": 2}])
@pytest.mark.long
def test_an_evaluation_travels_with_the_next_training_and_changes_no_bit(sites, given):
    sites.train(rounds=4, **given)
    fl_sim.run(**TINY | given | {"rounds": 4}, data="data", partition="domain", out="simulated")
    assert outcome("run", states=False) == outcome("simulated", states=False)
    if not given:  # describe, join, the first training, four evaluations, and finish
        assert sites._pushed == 3 * 8


def test_a_server_that_dies_before_its_commit_finds_the_sites_state_still_there(sites, monkeypatch):
    def dying(folder, state, commit=fl_sim.runs.folder.RunFolder.commit):
        if state.round == 2:
            raise KeyboardInterrupt
        commit(folder, state)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("fl_sim.runs.folder.RunFolder.commit", dying)
        sites.train(rounds=3)
    assert json.loads(sent("a")[-1]).items() >= {"kind": "train", "round": 3}.items()
    sites.train(rounds=3)
    fl_sim.run(**TINY | {"rounds": 3}, data="data", partition="domain", out="simulated")
    assert outcome("run", states=False) == outcome("simulated", states=False)
