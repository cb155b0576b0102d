"""Thresholds, model cards and ONNX files."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file
from samples import TINY, command, page_text, read_csv, write_domains
from scipy.special import softmax

import fl_sim

onnxruntime.disable_telemetry_events()


@pytest.fixture
def two_classes(patients):
    return TINY | {"data": patients, "method": "fedavg", "val_fraction": 0.3, "out": "run"}


def about(folder="model"):
    return json.loads(Path(folder, "model.json").read_text())


def export_at(sensitivity, *more, source="run", out="model"):
    return command("export", source, "--out", out, "--sensitivity", sensitivity, *more)


@pytest.mark.parametrize(("client", "typed"), [(None, "90"), ("a", "0.9"), ("b", "90%")])
def test_the_threshold_is_chosen_on_validation_images_and_used(two_classes, client, typed):
    fl_sim.run(**two_classes)
    whose = ["--client", client] if client else []
    assert export_at(typed, "--positive", "ILL", *whose)[0] == 0
    stored = [load_file(f"run/clients/{one}/predictions.safetensors") for one in client or "ab"]
    ill = np.concatenate(
        [softmax(s["val_logits"], axis=1)[s["val_labels"] == 0, 0] for s in stored]
    )
    model = fl_sim.load("model")
    assert (model.positive, about()["format"]) == ("ill", 2)
    assert model.threshold == pytest.approx(np.sort(ill)[int(len(ill) / 10)], abs=1e-4)
    printed = command("predict", "model", Path(two_classes["data"]).parent, "--probabilities")[1]
    Path("out.csv").write_text(printed)
    rows = read_csv("out.csv")
    for row in rows:
        assert (row["label"] == "ill") == (float(row["probability of ill"]) >= model.threshold)
        assert row["confidence"] == row[f"probability of {row['label']}"]
    assert any(float(row["confidence"]) < 0.5 for row in rows)
    assert repr(model.threshold) in Path("model/model-card.md").read_text()


@pytest.mark.parametrize(
    ("change", "words", "cause"),
    [
        ({}, ["90"], "--positive names the class.*ill, well"),
        ({}, ["90", "--positive", "sick"], "no class 'sick'"),
        ({}, ["190", "--positive", "ill"], "should be a percentage"),
        ({}, ["nan", "--positive", "ill"], "should be a percentage"),
        ({"val_fraction": 0}, ["90", "--positive", "ill"], "larger `val-fraction`"),
    ],
)
def test_a_threshold_that_cannot_be_chosen_is_refused(two_classes, change, words, cause):
    fl_sim.run(**two_classes | {"rounds": 1} | change)
    status, _, errors = export_at(*words)
    assert status == 2 and re.search(cause, errors) and not Path("model").exists()


def test_sites_choose_a_threshold_on_their_own_images_and_the_server_on_their_sums(sites):
    for site in "abc":
        sites.point(site, write_domains(Path("two", site), [site], each=20, classes="xy") / site)
    sites.train(method="fedavg", val_fraction=0.25)
    status, _, errors = export_at(100, "--positive", "x", source="a", out="own")
    assert status == 0 and "rests on 5 validation images" in errors
    assert export_at(100, "--positive", "x")[0] == 0
    own, common = (about(folder)["operating_point"] for folder in ("own", "model"))
    assert common["validation_positives"] == 15
    assert own["threshold"] - 0.005 < common["threshold"] <= own["threshold"] + 1e-4


@pytest.mark.parametrize("method", ["fedavg", "closed-form"])
def test_the_card_names_only_the_settings_that_were_used(two_classes, method):
    fl_sim.run(**two_classes | {"method": method})
    assert command("export", "run", "--out", "model")[0] == 0
    assert ("| rounds |" in Path("model/model-card.md").read_text()) == (method == "fedavg")


def test_the_card_has_the_run_the_counts_and_the_scores_and_no_path(two_classes):
    summary = fl_sim.run(**two_classes | {"method": "fedrep"})
    assert command("export", "run", "--client", "b", "--out", "model")[0] == 0
    card, own = Path("model/model-card.md").read_text(), summary["clients"]["b"]
    assert about()["run"] in card and about()["format"] == 1
    assert f"{own['n_train']} training, {own['n_val']} validation, {own['n_test']} test" in card
    assert f"| b | {own['n_test']} | {own['accuracy']:.1f} (" in card
    assert "## Limits" in card and "/tmp" not in card and "scans" not in card


def test_a_model_that_clients_changed_before_scoring_does_not_get_their_scores(two_classes):
    fl_sim.run(**two_classes | {"method": "fedavg-ft"}, cache_dir="cache")
    assert "scoring this model" in command("export", "run", "--out", "scored")[2]
    shutil.rmtree("cache")
    status, _, errors = export_at("90", "--positive", "ill")
    assert status == 2 and "give --client" in errors
    assert command("export", "run", "--out", "model")[0] == 0
    assert "has not been scored" in Path("model/model-card.md").read_text()


@pytest.mark.report
@pytest.mark.plots
def test_the_report_shows_the_threshold_that_a_clients_own_model_gets(two_classes):
    fl_sim.run(**two_classes | {"method": "fedrep"})
    assert export_at(90, "--positive", "ill", "--client", "a")[0] == 0
    shown = " ".join(page_text("run/report.html").split())
    assert f"ill a 90 {fl_sim.load('model').threshold:.4g} " in shown
    assert "ill All the clients" not in shown
