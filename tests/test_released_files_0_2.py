"""What release 0.2.0 stored still opens, exports and resumes."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from samples import ROOT, command, metrics, read_csv

import fl_sim

STORED = ROOT / "tests/fixtures/format-2"


@pytest.fixture(autouse=True)
def stored(tmp_path, in_scratch_folder):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    zipfile.ZipFile("scans.zip").extractall()
    for file in Path("kits").glob("*/state/site.json"):  # as starting the site here would
        file.write_text(file.read_text().replace("/example", str(tmp_path)))


def read(path):
    return json.loads(Path(path).read_text())


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def test_a_finished_run_keeps_its_figures_and_exports_the_same_model():
    assert command("report", "run")[0] == 0
    assert read("run/summary.json").items() >= read(STORED / "run/summary.json").items()
    evaluations = [read(root / "run/evaluation.json")["overall"] for root in (Path(), STORED)]
    assert evaluations[0]["accuracy"] == pytest.approx(evaluations[1]["accuracy"])
    words = ["--sensitivity", 90, "--positive", "ill", "--out", "again"]
    assert command("export", "run", *words)[0] == 0
    np.testing.assert_equal(weights("again"), weights("model"))
    assert fl_sim.load("again").threshold == pytest.approx(fl_sim.load("model").threshold)


def test_an_export_gives_the_releases_answers():
    expected = read_csv("predicted.csv")
    Path("now.csv").write_text(command("predict", "model", *(row["path"] for row in expected))[1])
    for old, new in zip(expected, read_csv("now.csv"), strict=True):
        assert new["label"] == old["label"]
        assert float(new["confidence"]) == pytest.approx(float(old["confidence"]), abs=1e-4)


def test_an_unfinished_private_run_ends_with_the_noise_that_it_began_with():
    summary = fl_sim.run(preset="private.toml", out="unfinished-private")
    assert metrics("unfinished-private")[:2] == metrics(STORED / "unfinished-private")
    for name, expected in read("undisturbed-private.json")["clients"].items():
        assert summary["clients"][name]["loss"] == pytest.approx(expected["loss"], abs=1e-4)
    planned = read("undisturbed-private.json")["privacy"]["epsilon"]
    assert summary["privacy"]["epsilon"] == pytest.approx(planned)


def test_a_comparison_keeps_its_winner_and_its_figures():
    assert command("report", "comparison")[0] == 0
    new, old = (read(root / "comparison/comparison.json") for root in (Path(), STORED))
    assert (new["winner"], new["learned"]) == (old["winner"], old["learned"])
    for name, candidate in old["candidates"].items():
        assert new["candidates"][name]["test"] == pytest.approx(candidate["test"])


def test_a_run_on_sites_keeps_its_figures():
    assert command("report", "run-on-sites")[0] == 0
    new, old = (read(root / "run-on-sites/summary.json") for root in (Path(), STORED))
    assert new.items() >= old.items()


def test_a_sites_state_keeps_its_key_its_pins_its_spending_and_its_model():
    status, output, _ = command("status", "kits/a")
    lines = Path("status.txt").read_text().splitlines()
    assert status == 0
    assert {lines[3], lines[4], *lines[-2:]} <= set(output.splitlines())
    run = read("site-model/model.json")["run"]
    assert command("export", "kits/a", "--run", run, "--out", "again")[0] == 0
    np.testing.assert_equal(weights("again"), weights("site-model"))
    assert "with ε at most 3" in Path("again/model-card.md").read_text()
