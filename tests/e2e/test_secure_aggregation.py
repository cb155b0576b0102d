"""Secure aggregation, and what a real site does to keep its promises."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Error, Message
from local_sites import LocalSites
from samples import TINY, TINY_A2XP, command, metrics, outcome, shared
from scipy import stats

import fl_sim
from fl_sim.privacy.keys import Keyring
from fl_sim.privacy.secure_aggregation import masked, unmasked_sum
from fl_sim.server.transports import Sites
from fl_sim.site.state import SiteState
from fl_sim.site.storage import SiteStorage

MASKED = {"secure_aggregation": True}
NOISY = {"epsilon": 3, "batch_size": 64}


def entries(site, kind="train"):
    lines = SiteState(Path(site)).sent_file.read_text().splitlines()
    return [entry for entry in map(json.loads, lines) if entry["kind"] == kind]


def fingerprints(names="abc"):
    return [command("pin", name)[1].split()[3] for name in names]


@pytest.fixture
def pinned(sites, monkeypatch):
    monkeypatch.setattr("fl_sim.server.secure_aggregation.PAUSE_SECONDS", 0)
    assert [command("pin", name, *fingerprints())[0] for name in "abc"] == [0, 0, 0]
    return sites


def simulated(**settings):
    fl_sim.run(**TINY | settings, data="data", partition="domain", out="simulated")
    return outcome("simulated", states=False)


def altering_tasks(monkeypatch, change):
    def task(transport, job, real=Sites.task, **fields):
        made = real(transport, job, **fields)
        return made.model_copy(update=change(made) if made.kind == "train" else {})

    monkeypatch.setattr(Sites, "task", task)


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


def test_the_sum_is_exact_up_to_the_limit_and_an_overflow_is_refused():
    def upload(client, value, on="round"):
        secrets = {
            other: "".join(sorted(client + other)).encode() for other in "abc" if other != client
        }
        return masked({"w": np.array([value, -0.25])}, {}, 2, client, secrets, on)

    most = 2.0**35 / 3 / 2 - 1
    assert unmasked_sum(upload(one, most) for one in "abc")["w"] == pytest.approx([6 * most, -1.5])
    with pytest.raises(FloatingPointError, match="overflow"):
        upload("a", most + 2)
    with pytest.raises(fl_sim.RunError, match="do not cancel"):
        unmasked_sum([upload("a", 1), upload("b", 1), upload("c", 1, on="other weights")])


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
        (TINY_A2XP | {"target": ""}, "experts comes from one site"),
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
    ("typed", "cause"),
    [
        (lambda a, b, c: [b], "two or more"),
        (lambda a, b, c: [b, c[:-1]], "32 hexadecimal digits"),
        (lambda a, b, c: [f"a={b[2:]}", b, c], "not this site's own fingerprint"),
        (lambda a, b, c: [b, f"c={b[2:]}"], "the same fingerprint"),
        (lambda a, b, c: [b, b, c], "each site once"),
        (lambda a, b, c: [f"{b[:2]}{b[2:].upper().replace('-', ' ')},", c], ""),
    ],
)
def test_fingerprints_are_checked_as_they_are_typed(sites, typed, cause):
    status, _, errors = command("pin", "a", *typed(*fingerprints()))
    assert (status, cause in errors) == (2 if cause else 0, True)


@pytest.mark.parametrize(
    ("field", "cause"), [(None, "swapped on the way"), ("key", "'c' did not sign the key")]
)
def test_a_swapped_key_is_refused_before_anything_is_sent(pinned, monkeypatch, field, cause):
    def swapped(task):
        own = Keyring(Path("server"), "c").offer(task.job, Path("server"))
        offer = task.offers["c"].model_copy(update={field: own.key}) if field else own
        return {"offers": task.offers | {"c": offer}}

    altering_tasks(monkeypatch, swapped)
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

    altering_tasks(monkeypatch, told_apart)
    with pytest.raises(fl_sim.RunError, match="masks do not cancel"):
        pinned.train(**MASKED, schedule="cosine")


def test_a_site_masks_no_second_reply_for_one_round(pinned, monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    pinned.train(**MASKED, rounds=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("fl_sim.server.round.combine", fail)
        pinned.train(**MASKED)
    altering_tasks(monkeypatch, lambda task: {"versions": dict.fromkeys(task.versions, 0)})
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
    altering_tasks(
        monkeypatch,
        lambda task: {"job": task.job.model_copy(update={"noise": dict.fromkeys("abc", 0.3)})},
    )
    with pytest.raises(fl_sim.RunError, match="over the 3 that it declares"):
        sites.train(**NOISY)
    assert (accounts("a"), entries("a")[0]["tensors"]) == ([], {})


def test_a_server_that_repeats_a_round_with_other_weights_pays_again(sites, monkeypatch):
    altering_tasks(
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
