"""Ways in which an operator got round a site's limit in release 0.2.0. Each test fails there."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from hostile import CLASSES, Operator, weights_for, write_site
from samples import command, write_picture

from fl_sim.data.selections import load_selections
from fl_sim.site.approvals import Approvals


@pytest.fixture
def data():
    return write_site("scans")


@pytest.fixture
def operator(data):
    return Operator(data, epsilon=8)


@pytest.fixture
def kit():
    command("provision", "--host", "127.0.0.1", "--port", 9, "--sites", "a", "--out", "kits")
    return Path("kits/a").absolute()


def spent():
    return float(re.search(r"privacy spent: epsilon (\S+)", command("status", "a")[1])[1])


def names_by_split(operator, job):
    assert not operator.ask("evaluate", job, weights_for(job))[0]["error"]
    data = load_selections(operator.state.run(job.run_id) / "split.safetensors")["a"]
    return {split: set(map(one.cache.describe, one.indices)) for split, one in data.items()}


def test_no_exact_score_leaves_and_noised_ones_are_charged_and_sent_once(operator):
    job = operator.join()
    replies = [
        operator.ask("evaluate", job, weights_for(job, seed=seed), final=True)[0]["evaluation"]
        for seed in (0, 1, 2, 0)
    ]
    assert not any(one["test"] or one["val"] or one["sums"] for one in replies)
    assert [set(one["noised"]) for one in replies[:3]] == [{"val", "test"}, set(), set()]
    assert replies[3] == replies[0]
    assert spent() == pytest.approx(2, abs=0.01)


def test_a_tiny_clipping_norm_is_refused_on_any_site(data):
    for operator in (Operator(data, "limited", epsilon=8), Operator(data, "open")):
        job = operator.join(unchecked={"clip": 1e-33})
        report, upload = operator.ask("train", job, weights_for(job))
        assert (upload, "clip = 1e-33 should be from" in report["error"]) == ({}, True)


def test_a_subset_cannot_isolate_a_patient(operator):
    job = operator.join(subset=0.5)
    report, upload = operator.ask("train", job, weights_for(job))
    assert (upload, "Leave out `subset`" in report["error"]) == ({}, True)


def test_a_round_that_overflows_is_charged_and_names_no_tensor(operator):
    job = operator.join(method="fedrep", lr=1e38, clip=1e4)
    before = spent()
    report, _ = operator.ask("train", job, weights_for(job))
    assert spent() > before
    assert not (report["error"] or report["diverged"])


def test_leaving_a_class_out_does_not_ask_whether_a_patient_has_it(data):
    operator, answers = Operator(data, epsilon=8), []
    operator.join()
    for rows in ("", "rare.png,rare,p99\n"):
        write_picture("scans/rare.png")
        data.write_text(data.read_text() + rows)
        operator.start(data, epsilon=8)
        job = operator.join(test_fraction=0.999, val_fraction=0, epsilon=1)
        report = operator.ask("evaluate", job, weights_for(job))[0]
        answers.append((operator.ask("describe", operator.draft())[0]["survey"], report["error"]))
    assert answers[0] == answers[1]
    assert answers[1][0]["classes"] == list(CLASSES)


def test_a_signing_key_that_came_in_the_kit_is_warned_of_until_it_is_replaced(kit):
    (kit / "state/keys").mkdir(parents=True)
    (kit / "state/keys/signing.key").write_bytes(bytes(32))
    _, planted, errors = command("pin", kit)
    assert "does not know the state" in errors and f"fl-sim pin {kit} --new-key" in errors
    assert "does not know the state" in command("status", kit)[2]
    _, renewed, errors = command("pin", kit, "--new-key")
    assert renewed != planted and "warning" not in errors
    assert next(kit.glob("state/set-aside-*/keys/signing.key")).read_bytes() == bytes(32)


def test_a_ledger_with_a_negative_epsilon_is_refused(operator):
    ledger = {"format": 1, "runs": {"gift": {"unit": "image", "epsilon": -1000}}}
    Path("a/ledger.json").write_text(json.dumps(ledger))
    assert "its ledger has a problem" in operator.ask("join", operator.draft())[0]["error"]


@pytest.mark.parametrize("policy", [{}, {"epsilon": 8}, {"approve": True}])
def test_nothing_is_imported_from_a_kit(data, kit, policy, monkeypatch):
    monkeypatch.setattr("fl_sim.site.approvals.ANSWER_SECONDS", 0)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for module in ("kits", "kits.a", "kits.a.extra"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    (kit / "extra.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')\n")
    operator = Operator(data, **policy)
    job = operator.draft(epsilon="off", unchecked={"method": "kits.a.extra:M"})
    error = operator.ask("describe", job)[0]["error"]
    assert not Path("ran").exists()
    assert error and (policy or "a site imports nothing from there" in error)


def test_a_sites_own_method_is_imported_only_once_the_run_is_approved(data, monkeypatch):
    monkeypatch.setattr("fl_sim.site.approvals.ANSWER_SECONDS", 0)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("patiently.py").write_text("import fl_sim\nopen('ran', 'w')\nclass M(fl_sim.Method): pass")
    operator = Operator(data, approve=True)
    job = operator.draft(epsilon="off", unchecked={"method": "patiently:M"})
    assert operator.ask("describe", job)[0]["undecided"]
    assert not Path("ran").exists()
    command("approve", "a", Approvals(operator.state).waiting()[0]["id"])
    assert operator.ask("describe", job)[0]["survey"] and Path("ran").exists()


@pytest.mark.parametrize("grouped", [False, True])
def test_no_setting_moves_a_unit_between_splits(grouped):
    operator = Operator(write_site("scans", grouped=grouped), epsilon=100)
    first = names_by_split(operator, operator.join())
    for change in ({"image_size": 16}, {"val_fraction": 0.5}, {"test_fraction": 0.6, "seed": 1}):
        assert names_by_split(operator, operator.join(**change)) == first
    assert all(first.values())


def test_a_noised_sum_lies_on_a_grid_so_that_its_low_bits_tell_nothing(data):
    operator = Operator(data)
    units = operator.ask("join", operator.draft())[0]["survey"]["holding"]["n_patients"]
    job = operator.join(noise=0.25, epsilon=100, clip=2, model_args={"embed_dim": 256, "depth": 1})
    zeros = weights_for(job, scale=0)
    sums = -units * operator.ask("train", job, zeros)[1]["head.weight"].astype(float)
    steps = sums / (2 * 2.0**-20)
    assert np.median(np.abs(steps - steps.round())) < 0.05  # off a grid, it is a quarter


def test_an_approval_for_one_round_serves_no_other(data, monkeypatch):
    monkeypatch.setattr("fl_sim.site.approvals.ANSWER_SECONDS", 0)
    operator = Operator(data, approve=True)
    job = operator.join(epsilon="off")
    command("approve", "a", Approvals(operator.state).waiting()[0]["id"])
    nameless = job.model_copy(update={"run_id": ""})
    assert not operator.ask("train", nameless, weights_for(job))[1]
    assert operator.ask("train", job, weights_for(job))[1]
    report, upload = operator.ask("train", job, weights_for(job), number=999)
    assert (upload, "round 999 is not in them" in report["error"]) == ({}, True)


def test_a_run_keeps_its_settings_and_cannot_go_on_after_its_end(operator):
    job = operator.join(rounds=3)
    assert operator.ask("train", job, weights_for(job))[1]
    other = job.model_copy(update={"settings": job.settings.model_copy(update={"lr": 2})})
    assert (
        "this run's have changed" in operator.ask("train", other, weights_for(job), 2)[0]["error"]
    )
    operator.ask("finish", job)
    assert "this run has ended" in operator.ask("train", job, weights_for(job), 2)[0]["error"]


def test_an_upload_without_noise_under_a_charged_runs_id_shows_in_the_status(data):
    operator = Operator(data)
    job = operator.join()
    plain = job.model_copy(update={"settings": job.settings.model_copy(update={"epsilon": None})})
    assert all(operator.ask("train", one, weights_for(job))[1] for one in (job, plain))
    assert "beside 1 run with no noise" in command("status", "a")[1]


def test_an_older_ledger_is_refused(operator):
    first = operator.join()
    operator.ask("train", first, weights_for(first))
    shutil.copy("a/ledger.json", "backup.json")
    second = operator.join()
    operator.ask("train", second, weights_for(second))
    shutil.copy("backup.json", "a/ledger.json")
    assert "its ledger has a problem" in operator.ask("join", operator.draft())[0]["error"]
    status, _, errors = command("status", "a")
    assert (status, "is older than the log" in errors) == (2, True)


@pytest.mark.parametrize("policy", [{}, {"epsilon": 8}])
@pytest.mark.parametrize("data", ["scans", "list.csv"])
def test_patients_are_not_sent_as_classes_from_under_a_split_or_from_a_table(policy, data):
    rows = ["path,label"]
    for number in range(12):
        name = f"scans/{('training_set', 'test_set')[number % 2]}/patient{number:03}/0.png"
        write_picture(name)
        rows.append(f"{name},patient{number:03}")
    Path("list.csv").write_text("\n".join(rows))
    operator = Operator(Path(data).absolute(), **policy)
    report = operator.ask("describe", operator.draft())[0]
    assert report["error"] and "patient0" not in json.dumps(report)
    assert "look like patients" in operator.log()[0]["not_sent"]


@pytest.mark.parametrize("policy", [{}, {"epsilon": 8}])
@pytest.mark.parametrize("kind", [OSError, RuntimeError, KeyError])
def test_no_exception_carries_a_sites_path_to_the_server(data, policy, kind, monkeypatch):
    def fail(*_):
        raise kind("/srv/images/Kari Nordmann/scan.png")

    operator = Operator(data, **policy)
    job = operator.join()
    monkeypatch.setattr("fl_sim.training.data_loader.BatchLoader.images", fail)
    report = operator.ask("train", job, weights_for(job))[0]
    assert report["error"] and "Nordmann" not in report["error"]
    assert "Nordmann" in operator.log()[-1]["not_sent"]


def test_a_missing_file_is_named_without_the_sites_folders(data):
    operator = Operator(data)
    job = operator.draft(unchecked={"weights": "ours.safetensors"})
    error = operator.ask("join", job)[0]["error"]
    assert "KIT/weights/ours.safetensors" in error and str(Path.cwd()) not in error
