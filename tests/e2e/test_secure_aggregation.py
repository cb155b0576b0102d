"""Secure aggregation, and what a real site does to keep its promises."""

from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Error, Message
from local_sites import LocalSites, altering_instructions, entries, fingerprints
from samples import TINY, TINY_A2XP, command, metrics, outcome, shared
from scipy import stats

import fl_sim
from fl_sim.privacy.keys import Keyring
from fl_sim.site.state import SiteState

MASKED = {"secure_aggregation": True}


@pytest.fixture
def pinned(sites, monkeypatch):
    monkeypatch.setattr("fl_sim.server.secure_aggregation.PAUSE_SECONDS", 0)
    assert [command("pin", name, *fingerprints())[0] for name in "abc"] == [0, 0, 0]
    return sites


def simulated(**settings):
    fl_sim.run(**TINY | settings, data="data", partition="domain", out="simulated")
    return outcome("simulated", states=False)


@pytest.mark.parametrize(
    "given",
    [
        {"method": "fedperfix"},
        {"method": "fedavg", "aggregator": "fedavgm"},
        {"method": "lora"},
        {"method": "closed-form", "method_args": "shrinkage=0.9,temperature=100"},
        {"method": "fedbn", "model": "test_resnet", "model_args": {}, "image_size": 16},
    ],
)
@pytest.mark.long
def test_masked_and_plain_runs_agree_after_a_round(tiny, given):
    fl_sim.run(**tiny | given | {"rounds": 1, "out": "plain"})
    fl_sim.run(**tiny | given | MASKED | {"rounds": 1})
    weights = [
        {k: v for k, v in shared(out).items() if "closed_form" not in k} for out in ("run", "plain")
    ]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-5)


def test_each_masked_upload_is_uniform_and_no_two_rounds_share_a_mask(tiny, traffic):
    fl_sim.run(**tiny | MASKED)
    uploads = [
        np.concatenate([tensor.ravel() for tensor in upload.values()])
        for exchange in traffic
        for upload in exchange.up.values()
    ]
    assert len(uploads) == 6
    for words in (*uploads, uploads[0] - uploads[3], uploads[0] + uploads[1]):
        for byte in words.view(np.uint8).reshape(-1, 8).T:
            assert stats.chisquare(np.bincount(byte, minlength=256)).pvalue > 1e-7


def test_an_update_that_would_overflow_ends_the_run(tiny):
    with pytest.raises(fl_sim.RunError, match="masked without overflow"):
        fl_sim.run(**tiny | MASKED, method="faulty:Scaled", method_args="factor=1e12")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"clients": 2}, "needs 3 or more sites"),
        ({"fraction": 0.7}, "`fraction` must be 1"),
        ({"aggregator": "median"}, "may read each site's update"),
        ({"method": "scaffold"}, "rule of its own"),
        (TINY_A2XP | {"target": ""}, "comes from one site"),
    ],
)
def test_what_would_reveal_one_site_is_refused(tiny, given, cause):
    with pytest.raises(fl_sim.InputError, match=cause):
        fl_sim.run(**tiny | MASKED | given)


def test_three_sites_give_the_masked_simulations_bits(pinned):
    pinned.restrict("a", secure_aggregation=True)
    with pytest.raises(fl_sim.InputError, match="policy insists on `secure-aggregation`"):
        pinned.train()
    pinned.train(**MASKED, rounds=3)
    assert outcome("run", states=False) == simulated(**MASKED, rounds=3)
    assert not list(Path("a").glob("runs/*/reply-*"))


def test_sites_mask_only_for_the_whole_set_that_they_pinned(sites):
    with pytest.raises(fl_sim.InputError, match="not pinned the other sites' keys"):
        sites.train(**MASKED)
    for name in "abc":
        command("pin", name, *fingerprints(), f"d={'0' * 32}")
    with pytest.raises(
        fl_sim.InputError, match="pinned the sites a, b, c, d, and masks for no other"
    ):
        sites.train(**MASKED)
    assert "--replace" in command("pin", "a", *fingerprints())[2]
    assert command("pin", "a", *fingerprints(), "--replace")[0] == 0


@pytest.mark.parametrize(
    ("field", "cause"), [(None, "swapped on the way"), ("key", "'c' did not sign the key")]
)
def test_a_swapped_key_is_refused_before_anything_is_sent(pinned, monkeypatch, field, cause):
    def swapped(task):
        own = Keyring(Path("server"), "c").offer(task.job, Path("server"))
        offer = task.offers["c"].model_copy(update={field: own.key}) if field else own
        return {"offers": task.offers | {"c": offer}}

    altering_instructions(monkeypatch, swapped)
    with pytest.raises(fl_sim.RunError, match=cause):
        pinned.train(**MASKED)
    assert not any(entry["tensors"] for site in "ab" for entry in entries(site))


@pytest.mark.parametrize("change", [{"lr": 1e-30}, {"rounds": 10**9}])
def test_sites_that_were_told_other_settings_give_a_sum_of_noise(pinned, monkeypatch, change):
    """A server has all but one site learn nothing, and gathers signed keys for each story."""

    def told_apart(task):
        job = task.job.model_copy(update={"settings": task.job.settings.model_copy(update=change)})
        keys = {site: SiteState(Path(site)).keyring(site) for site in "abc"}
        offers = {s: keys[s].offer(job, Path(s, "runs", job.run_id)) for s in "abc"}
        return {} if "a" in task.versions else {"job": job, "offers": offers}

    altering_instructions(monkeypatch, told_apart)
    with pytest.raises(fl_sim.RunError, match="masks do not cancel"):
        pinned.train(**MASKED, schedule="cosine")


def test_a_site_masks_no_second_reply_for_one_round(pinned, monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    pinned.train(**MASKED, rounds=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("fl_sim.server.round.aggregate", fail)
        pinned.train(**MASKED)
    altering_instructions(monkeypatch, lambda task: {"versions": dict.fromkeys(task.versions, 0)})
    with pytest.raises(fl_sim.RunError, match="uses no mask twice"):
        pinned.train(**MASKED)


def test_a_round_waits_for_a_site_that_left_and_ends_with_the_undisturbed_bits(
    pinned, monkeypatch, caplog
):
    def losing_c_once(self, ids, pull=LocalSites.pull_messages):
        replies = pull(self, ids)
        if len(entries("c")) == 2 and not lost:
            lost.append(replies.pop([one.metadata.src_node_id for one in replies].index(13)))
            replies.append(Message(error=Error(0, "gone"), metadata=lost[0].metadata))
        return replies

    lost = []
    monkeypatch.setattr(LocalSites, "pull_messages", losing_c_once)
    pinned.train(**MASKED, rounds=3, eval_every=9)
    assert "round 2 needs every site, and waits for c" in caplog.text
    assert entries("c")[1]["tensors"] == entries("c")[2]["tensors"]
    assert outcome("run", states=False) == simulated(**MASKED, rounds=3, eval_every=9)


def test_no_round_goes_on_without_a_site_that_stays_away(pinned):
    pinned.train(**MASKED, rounds=1)
    pinned.online.remove("c")
    with pytest.raises(fl_sim.RunError, match="did not connect"):
        pinned.train(**MASKED, quorum=0.1)
    assert len(metrics("run")) == 1
