"""The policy keys that go with a site's limit, and whose its state is."""

import importlib
import json
import math
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hostile import RUN, Operator, weights_for, write_site
from samples import command, page_text, shared, split_of, write_npz, write_picture
from scipy import stats

import fl_sim
from fl_sim.data.selections import load_selections
from fl_sim.privacy.secure_random import Stream
from fl_sim.site import provenance
from fl_sim.site import stored_replies as releases
from fl_sim.site.approvals import Approvals
from fl_sim.site.limited_storage import LimitedStorage
from fl_sim.site.outgoing_gate import FIXED_ERROR
from fl_sim.site.policy import read_policy
from fl_sim.site.split import listed_images
from fl_sim.site.state import SiteState

pytestmark = pytest.mark.usefixtures("seeded_noise")
HEAD = {"method": "closed-form", "epsilon": 3, "image_size": 8, "min_samples": 1}


def places(operator):
    return {one.name: one.split for one in listed_images(operator.state).inventory.entries}


def refusal(operator, **given):
    return operator.ask("join", operator.draft(**given))[0]["error"]


@pytest.mark.parametrize(
    ("policy", "shares"),
    [({}, [0.6, 0.15, 0.25]), ({"test-fraction": 0.4, "val-fraction": 0}, [0.6, 0, 0.4])],
)
def test_a_site_takes_its_policys_shares_and_keeps_them_once_it_has_spent(policy, shares):
    operator = Operator(data := write_site("scans", 600), epsilon=8, **policy)
    Path("a/keys/split.key").write_bytes(bytes(32))
    first = places(operator)
    by_patient = {name.split("-")[0]: split for name, split in first.items()}
    assert all(split == by_patient[name.split("-")[0]] for name, split in first.items())
    assert np.bincount(list(by_patient.values())) / 600 == pytest.approx(shares, abs=0.05)
    assert (operator.join().sizes["a"].val == 0) == (shares[1] == 0)
    operator.start(data, epsilon=8)
    assert places(operator) == first
    operator.start(data, epsilon=8, test_fraction=0.3)
    with pytest.raises(fl_sim.InputError, match="would move patients between splits"):
        places(operator)


def test_a_patient_stays_in_place_when_a_spreadsheet_drops_zeros_and_an_image_when_it_is_renamed():
    data = write_site("scans")
    data.write_text(data.read_text().replace(",p", ",00"))
    first = places(operator := Operator(data, epsilon=8))
    data.write_text(data.read_text().replace(",00", ","))
    operator.start(data, epsilon=8)
    assert places(operator) == first
    first = places(operator := Operator(data := write_site("plain", grouped=False), "b", epsilon=8))
    for file in Path("plain").glob("*.png"):
        file.rename(file.with_name(f"new-{file.name}"))
    data.write_text(data.read_text().replace("\np", "\nnew-p"))
    operator.start(data, epsilon=8)
    assert places(operator) == {f"new-{name}": split for name, split in first.items()}


@pytest.mark.parametrize("form", ["zip", "npz", "findings"])
def test_a_limit_works_on_every_form_of_data(sites, form):
    given = dict(HEAD)
    for site in "abc":
        own = {"data": str(write_npz(Path(f"{site}.npz").absolute()))}
        if form == "zip":
            own = {"data": shutil.make_archive(site + "-images", "zip", f"data/{site}")}
        elif form == "findings":
            data = write_site(f"{site}-scans")
            data.write_text(data.read_text().replace("0.png,ill", "0.png,ill|old"))
            own, given["task"] = {"data": str(data), "task": "multi-label"}, "multi-label"
        SiteState(Path(site)).set_up(site, Path.cwd(), own, read_policy({"epsilon": 100}))
    summary = sites.train(**given | {"epsilon": 100})
    assert (summary["clients_scored"], summary["left_out"]) == (3, [])

    def contents(selections):
        return sorted(
            (one.cache.pixels[index].tobytes(), label)
            for one in selections
            for index, label in zip(*one.of_each_class(one.cache.classes), strict=True)
        )

    (file,) = Path("c/runs").glob("*/split.safetensors")
    simulated = split_of(**own, clients=1, image_size=8).clients["c00"]
    assert contents(load_selections(file)["c"].values()) == contents(simulated.values())
    assert [command("export", "a", "--out", "model")[0], command("report", "run")[0]] == [0, 0]


def test_the_administrator_hears_of_what_contributes_nothing_and_the_server_does_not():
    data = write_site("scans")
    write_picture("scans/odd.png")
    data.write_text(data.read_text() + "odd.png,Kari Nordmann,p99\n")
    operator = Operator(data, epsilon=8, classes=["ill", "well"])
    job = operator.join(rounds=2)
    Path("scans/p1-0.png").write_bytes(b"no image")
    for kind in ("train", "evaluate"):
        operator.ask(kind, job, weights_for(job, scale=np.nan), final=True)
    heard = " ".join(entry["not_sent"] for entry in operator.log())
    for words in (
        "Kari Nordmann are not among",
        "p1-0.png (not a PNG",
        "in training,",
        "test images are not",
    ):
        assert words in heard
    replies = json.dumps([entry["report"] for entry in operator.log()])
    assert not any(words in replies for words in ("error", "Nordmann", "p1-0"))
    command("report", "a")
    assert "Nordmann" not in page_text("a/sent.html")


def test_min_count_and_min_samples_go_by_the_noised_sizes():
    operator = Operator(data := write_site("scans", 200), epsilon=8)
    sizes = operator.join().sizes["a"]
    total, least = sizes.train + sizes.val + sizes.test, min(sizes.val, sizes.test)
    assert total != 200 and not refusal(operator, min_samples=total)
    assert f"noised size of {total}" in refusal(operator, min_samples=total + 1)
    for count, is_refused in ((least, False), (least + 1, True)):
        operator.start(data, epsilon=8, min_count=count)
        assert ("by its noised size" in refusal(operator)) == is_refused


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"select_by": "loss"}, "sends no loss"),
        ({"classes": ("ill", "other")}, "all of this site's classes: ill, well"),
        ({"task": "multi-label"}, "this site's task is single-label"),
    ],
)
def test_what_a_limit_cannot_serve_is_refused_before_anything_is_spent(given, cause):
    assert cause in refusal(Operator(write_site("scans"), epsilon=8), **given)
    assert "privacy spent: epsilon 0 of 8\n" in command("status", "a")[1]


def test_a_round_takes_no_tensor_that_it_was_not_planned_to_receive():
    operator = Operator(write_site("scans"), epsilon=8)
    job = operator.join(method="closed-form")
    crafted = weights_for(job) | {"closed_form.sums": np.zeros((2, 16), "f4")}
    assert "this round has other tensors" in operator.ask("train", job, crafted)[0]["error"]


@pytest.fixture
def pinned(sites):
    everyone = [command("pin", name)[1].split()[3] for name in "abc"]
    for name in "abc":
        command("pin", name, *everyone)
        sites.restrict(name, epsilon=100)
    return sites


@pytest.mark.parametrize(("refusing", "sites_worth"), [("", 1), ("a", 1 + 2 / 3), ("abc", 3)])
@pytest.mark.long
def test_a_site_that_refuses_shared_noise_adds_all_of_its_own(
    pinned, monkeypatch, refusing, sites_worth
):
    for site in refusing:
        pinned.restrict(site, epsilon=100, shared_noise=False)
    given = HEAD | {"secure_aggregation": True, "model_args": {"embed_dim": 64, "depth": 1}}
    (cost,) = pinned.train(**given)["privacy"]["clients"]["a"]["mechanisms"]
    assert ("with shared noise" in command("status", "a")[1]) == (not refusing)
    monkeypatch.setattr(Stream, "normal", lambda _, *shape: np.zeros(shape))
    pinned.train(**given, out="quiet")
    noise = shared("run")["closed_form.products"] - shared("quiet")["closed_form.products"]
    assert noise.std() == pytest.approx(cost["noise"] * math.sqrt(2 * sites_worth), rel=0.04)


def test_a_server_that_leaves_such_a_site_to_share_is_refused(pinned):
    prepared = pinned.prepare(**HEAD, secure_aggregation=True)
    pinned.restrict("a", epsilon=100, shared_noise=False)
    with pytest.raises(fl_sim.InputError, match="has shared-noise = false"):
        pinned.play(prepared)


def test_the_report_says_what_shared_noise_costs_a_patient_at_several_sites(tiny):
    def delta(epsilon, shift):
        """Balle and Wang's, for two normal distributions that are `shift` deviations apart."""
        above, below = (stats.norm.cdf(side * shift / 2 - epsilon / shift) for side in (1, -1))
        return above - math.exp(epsilon) * below

    fl_sim.run(**tiny | HEAD, secure_aggregation=True)
    command("report", "run")
    assert (
        "runs one of the 3 sites, it is 3.8. For a patient who is at two sites it is 6.5, and at "
        "three 10.4"
    ) in page_text("run/report.html")
    for factor, epsilon, sites in ((1.5**0.5, 3.8, 1), (2, 6.5, 2), (3, 10.4, 3)):
        shift = factor / 1.3906
        assert delta(epsilon + 0.05, shift) < sites * 1e-5 < delta(epsilon - 0.05, shift)


def test_an_overflow_under_masks_is_told_by_the_sum_and_not_by_a_site(pinned):
    given = HEAD | {"method": "fedavg", "optimizer": "sgd", "lr": 1e12, "batch_size": 256}
    with pytest.raises(fl_sim.RunError, match="a site's update has changed too much"):
        pinned.train(**given, secure_aggregation=True)
    assert '"error"' not in Path("a/sent.jsonl").read_text()


@pytest.fixture
def kit():
    command("provision", "--host", "127.0.0.1", "--port", 9, "--sites", "a", "--out", "kits")
    return Path("kits/a").absolute()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("exact-scores = true", "`exact-scores` does nothing without its `epsilon`"),
        ('epsilon = 8\nunit = "Patients"', "does not say whose each image is"),
        ('epsilon = 8\nunit = "study"', "unit = 'study'"),
        ('epsilon = 8\nclasses = ["benign", "malignant"]', "no image has one of the policy's"),
        ("epsilon = 8\ntest-fraction = 25", "test-fraction = 25"),
        ("epsilon = 8\ntest-fraction = 0.9", "leave no images for training"),
    ],
)
def test_a_limit_that_cannot_hold_stops_the_site_before_it_connects(kit, text, cause):
    Path("policy.toml").write_text(text)
    data = write_site("scans", 6, grouped=False)
    status, _, errors = command("site", kit, "--data", data, "--policy", "policy.toml")
    assert (status, cause in errors) == (2, True), errors


def start(kit, monkeypatch, *flags, policy="epsilon = 8\napprove = true"):
    """Run `fl-sim site` up to where it would connect, and return what it said."""
    monkeypatch.setattr("fl_sim.site.node.Worker", lambda _: open(kit / "kit.json"))  # noqa: SIM115
    monkeypatch.setattr("fl_sim.site.node.Node._await_server", lambda _: False)
    Path("policy.toml").write_text(policy)
    flags += ("--policy", "policy.toml") if policy else ()
    status, _, errors = command("site", kit, "--data", "scans/scans.csv", *flags)
    assert status == 0, errors
    return errors


def test_a_starting_site_shows_its_public_classes_and_what_its_limit_does_not_do(kit, monkeypatch):
    data = write_site("scans")
    rows = data.read_text().replace("group", "lesion_id").splitlines()
    data.write_text("\n".join([f"{rows[0]},split", *(f"{row},train" for row in rows[1:])]))
    said = start(kit, monkeypatch, "--columns", "group=lesion_id")
    for words in ("public classes: ill, well", "each value of 'lesion_id'", "own train, val"):
        assert words in said
    assert "does not know the state" not in said
    assert "has had a privacy limit, and now has none" in start(kit, monkeypatch, policy="")


def test_state_from_elsewhere_is_warned_of_everywhere_and_approves_nothing_until_it_is_accepted(
    kit, monkeypatch
):
    monkeypatch.setattr("fl_sim.site.approvals.ANSWER_SECONDS", 0)
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("XDG_STATE_HOME", str(Path("the operator's").absolute()))
        operator = Operator(write_site("scans"), kit / "state", epsilon=8, approve=True)
        operator.ask("describe", operator.draft())
        command("approve", kit, Approvals(operator.state).waiting()[0]["id"])
        assert operator.ask("describe", operator.draft())[0]["survey"]
    keys = operator.state.keyring("a").secrets_as_hex()
    assert "does not know the state" in start(kit, monkeypatch)
    assert operator.ask("describe", operator.draft())[0]["undecided"]
    assert "does not know the state" in Approvals(operator.state).waiting()[0]["summary"]
    command("pin", kit, f"b={'1' * 32}", f"c={'2' * 32}")
    assert all("does not know the state" in command(name, kit)[2] for name in ("pin", "status"))
    assert "warning" not in command("pin", kit, "--accept-state")[2]
    assert "does not know the state" not in start(kit, monkeypatch)
    assert operator.state.keyring("a").secrets_as_hex()[:3] == keys[:3]


@pytest.mark.parametrize("file", ["keys/signing.key", "keys/pins.json", "ledger.json"])
def test_a_file_that_a_later_kit_puts_over_the_sites_own_is_noticed(kit, file):
    for folder, digit in ((kit, "1"), (shutil.copytree(kit, "theirs"), "3")):
        command("pin", folder, f"b={digit * 32}", f"c={'2' * 32}")
    assert not provenance.is_foreign(SiteState(kit / "state"))
    shutil.copy(Path("theirs/state", file), kit / "state" / file)
    assert "does not know the state" in command("pin", kit)[2]


def test_a_new_key_ends_the_runs_and_counts_the_spending_against_every_split():
    operator = Operator(data := write_site("scans"), epsilon=8)
    first = operator.join(epsilon=5, noise=1)
    operator.ask("train", first, weights_for(first))
    command("pin", "a", "--new-key")
    operator.start(data, epsilon=8)
    assert (
        "this run's have changed"
        in operator.ask("train", first, weights_for(first, seed=1))[0]["error"]
    )
    second = operator.join(epsilon=3)
    operator.ask("evaluate", second, weights_for(second), final=True)
    ledger, split = operator.state.read_ledger(), listed_images(operator.state).split.id
    noises = [1, ledger.runs[second.run_id].scores["test"][0].noise]
    noises += [one.sizes.noise for one in ledger.sizes]
    # At order 4, a release adds 2/σ², and 3.088 turns the total into an epsilon.
    assert ledger.spent(8, split)[0] == pytest.approx(
        3.088 + sum(2 / n**2 for n in noises), abs=0.001
    )


def test_a_change_of_unit_counts_the_spending_against_every_split():
    operator = Operator(write_site("scans", grouped=False), epsilon=8)
    first = operator.join(epsilon=5, noise=1)
    operator.ask("train", first, weights_for(first))
    operator.start(write_site("grouped"), epsilon=8)
    command("stop", "a", "--run", first.run_id)
    second = operator.join(epsilon=3)
    operator.ask("evaluate", second, weights_for(second), final=True)
    ledger, split = operator.state.read_ledger(), listed_images(operator.state).split.id
    noises = [1, ledger.runs[second.run_id].scores["test"][0].noise]
    noises += [one.sizes.noise for one in ledger.sizes]
    expected = 3.088 + sum(2 / noise**2 for noise in noises)
    assert ledger.spent(8, split)[0] == pytest.approx(expected, abs=0.001)


def test_the_server_names_no_folder_for_a_site_to_import_from(kit, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    operator = Operator(write_site("images"), epsilon=8)
    job = operator.draft(lr=0.123).model_copy(update={"model_root": "/elsewhere"})
    assert not operator.ask("join", job)[0]["error"]
    assert "/elsewhere" not in sys.path

    Path("kits/a/planted.py").write_text("")
    climb = "/.." * len(Path(sys.prefix).parts)
    sys.path.append(sys.prefix + climb + str(Path("kits/a").absolute()))
    with pytest.raises(ImportError, match="inside a kit"):
        importlib.import_module("planted")


def test_a_charge_that_was_put_in_the_state_pays_for_no_round():
    theirs = Operator(data := write_site("scans"), folder="theirs", epsilon=8)
    job = theirs.join()
    with mock.patch.object(releases, "_store", side_effect=MemoryError):
        theirs.ask("train", job, weights_for(job))
    (planted,) = Path("theirs/runs").glob("*/pending-*")

    operator = Operator(data, epsilon=8)
    job = operator.join().model_copy(update={"run_id": job.run_id})
    operator.state.run(job.run_id).mkdir(parents=True)
    shutil.copy(planted, operator.state.run(job.run_id))
    assert not operator.ask("train", job, weights_for(job))[0]["error"]
    known = theirs.state.read_ledger().release_ids()
    assert not known & operator.state.read_ledger().release_ids()


@pytest.mark.parametrize(
    "given", [{"classes": ("ill",)}, {"model_args": RUN["model_args"] | {"global_pool": ""}}]
)
def test_a_run_that_cannot_be_scored_fails_whether_or_not_any_output_is_finite(given):
    data = write_site("scans")
    data.write_text(data.read_text().replace("well", "ill"))
    operator = Operator(data, epsilon=8)
    job = operator.join(**given)
    finite = weights_for(job)
    infinite = finite | {"head.bias": np.full_like(finite["head.bias"], np.inf)}
    errors = [operator.ask("evaluate", job, one)[0]["error"] for one in (finite, infinite)]
    assert errors == [FIXED_ERROR] * 2


def test_a_site_that_missed_the_final_evaluation_sends_its_scores_when_the_run_is_resumed(sites):
    sites.restrict("a", epsilon=8)
    with mock.patch.object(LimitedStorage, "evaluate", side_effect=MemoryError):
        assert sites.train(**HEAD)["clients_scored"] == 2
    assert sites.train(**HEAD)["clients_scored"] == 3
    (account,) = SiteState(Path("a")).read_ledger().runs.values()
    assert account.ended and not account.reserved and account.epsilon <= 3.001


def test_two_runs_cannot_share_a_folder():
    operator = Operator(write_site("scans"))
    job = operator.join().model_copy(update={"run_id": "Run/1"})
    assert "a run's id must be" in operator.ask("train", job, weights_for(job))[0]["error"]


@pytest.mark.parametrize("method", ["fedbabu", "fedavg-ft"])
def test_methods_that_fine_tune_without_noise_are_refused(method):
    operator = Operator(write_site("scans"), epsilon=8)
    job = operator.draft(unchecked={"method": method})
    assert "fine-tune" in operator.ask("join", job)[0]["error"]
    assert not operator.state.read_ledger().sizes


@pytest.mark.parametrize(("count", "tables"), [(100, 3), (101, 1)])
def test_with_many_classes_only_the_right_and_wrong_answers_leave(count, tables):
    operator = Operator(write_site("scans"), epsilon=8)
    job = operator.join(classes=("ill", "well", *map(str, range(count - 2))))
    report, _ = operator.ask("evaluate", job, weights_for(job), final=True)
    sent = report["evaluation"]["noised"]["test"]["tables"]
    assert len(sent) == tables and "answers" in sent


@pytest.mark.long
def test_a_masked_run_that_a_site_has_ended_is_refused_before_the_others_spend(pinned):
    given = {"method": "linear-probe", "secure_aggregation": True, "epsilon": 3, "min_samples": 1}
    with pytest.raises(KeyboardInterrupt):
        pinned.train(**given, on_round=mock.Mock(side_effect=KeyboardInterrupt))
    (run,) = (before := SiteState(Path("b")).read_ledger()).runs
    assert "give --run ID" in command("stop", "a")[2]
    command("stop", "a", "--run", run[:8])
    with pytest.raises(fl_sim.InputError, match=r"has ended here\. Choose another `out`"):
        pinned.train(**given)
    assert SiteState(Path("b")).read_ledger() == before
