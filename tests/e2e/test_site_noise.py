import json
from pathlib import Path

import pytest
import torch
from local_sites import altering_instructions, entries
from samples import command, shared

import fl_sim
from fl_sim.site.state import SiteState
from fl_sim.site.storage import SiteStorage

NOISY = {"epsilon": 3, "batch_size": 64}


def accounts(site):
    return list(SiteState(Path(site)).read_ledger().runs.values())


def test_two_runs_with_one_seed_get_other_noise_and_a_site_without_a_limit_adds_them_plainly(sites):
    first, _ = (sites.train(**NOISY, out=out) for out in ("first", "second"))
    assert not any(
        torch.equal(one, shared("second")[name]) for name, one in shared("first").items()
    )
    twice = 2 * first["privacy"]["clients"]["a"]["epsilon"]
    assert f"privacy spent: epsilon {twice:.3g}, delta 2e-05" in command("status", "a")[1]
    assert first["clients"]["a"]["loss"] and not first["privacy"]["noised_scores"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"epsilon": "off"}, "this run has no `epsilon`"),
        ({"delta": 0.01}, "`delta` of at most 1e-05"),
        ({"method": "fedbabu"}, "fine-tuned without noise"),
    ],
)
def test_a_policys_epsilon_cannot_be_sidestepped(sites, given, cause):
    sites.restrict("a", epsilon=8)
    with pytest.raises(fl_sim.InputError, match=cause):
        sites.train(**NOISY | given)


def test_a_site_checks_the_noise_that_the_server_names(sites, monkeypatch):
    altering_instructions(
        monkeypatch,
        lambda task: {"job": task.job.model_copy(update={"noise": dict.fromkeys("abc", 0.3)})},
    )
    with pytest.raises(fl_sim.RunError, match="over the 3 that it declares"):
        sites.train(**NOISY)
    assert (accounts("a"), entries("a")[0]["tensors"]) == ([], {})


def test_a_server_that_repeats_a_round_with_other_weights_pays_again(sites, monkeypatch):
    altering_instructions(
        monkeypatch, lambda task: {"round_info": task.round_info.model_copy(update={"round": 1})}
    )
    sites.train(**NOISY, method="fedavg")
    (account,) = accounts("a")
    assert len(account.releases) == 2


@pytest.mark.parametrize(
    "killed_in",
    [
        "fl_sim.site.storage.charge",
        "fl_sim.training.trainer.take_step",
        "fl_sim.site.stored_replies.sync",
        "fl_sim.client.state_store.StateStore.save",
        "sending",
    ],
)
@pytest.mark.long
def test_a_killed_site_sends_no_noise_uncharged_and_is_not_charged_twice(
    sites, monkeypatch, killed_in
):
    def die(*_):
        raise KeyboardInterrupt

    def after_sending(storage, *arguments, real=SiteStorage.sending):
        report, tensors = real(storage, *arguments)
        return die() if tensors else (report, tensors)

    def from_now_on(_):
        if killed_in == "sending":
            patch.setattr(SiteStorage, "sending", after_sending)
        else:
            patch.setattr(killed_in, die)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        sites.train(**NOISY, on_round=from_now_on)
    summary = sites.train(**NOISY)
    for site in "abc":
        (account,) = accounts(site)
        distinct = {json.dumps(entry["tensors"], sort_keys=True) for entry in entries(site)}
        assert len(distinct) == len(account.releases) == 2
        assert account.epsilon == summary["privacy"]["clients"][site]["epsilon"]
    assert sum(len(entries(site)) for site in "abc") == 6 + (killed_in == "sending")


@pytest.mark.parametrize("damage", [lambda file: file.write_text("{"), Path.unlink])
def test_a_damaged_or_missing_ledger_stops_a_site_from_spending(sites, damage):
    sites.train(**NOISY, rounds=1)
    damage(Path("a/ledger.json"))
    with pytest.raises(fl_sim.InputError, match="its ledger has a problem"):
        sites.train(**NOISY, out="next")
    assert command("status", "a")[0] == 2


def test_under_noise_a_sites_split_and_its_hash_follow_from_its_own_secret_alone(sites):
    def split(out, **given):
        sites.train(**NOISY, rounds=1, out=out, **given)
        plan = json.loads(Path(out, "run.json").read_text())
        own = json.loads(Path("a/runs", plan["job"]["run_id"], "split.json").read_text())
        assert plan["fingerprints"]["images of a"] != own
        return own

    first = split("first")
    assert split("second", seed=1) == first
    Path("a/keys/split.key").write_bytes(bytes(32))
    assert split("third") != first
