"""The README's and the tutorials' commands, run as they are written but on a tiny network."""

import json
import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from masks import dice
from PIL import Image
from samples import ROOT, TINY, TINY_VIT, command, flags, metrics, private, read_csv, shared

from fl_sim.engines.processes import free_port

SMALL = TINY | {"weights": "", "model": "vit_mini", "image_size": 8, "rounds": 1}


def follow(page, programs, before=""):
    shutil.copytree(ROOT / "docs/tutorials", "docs/tutorials")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.S)
    script = "".join(block for block in blocks if "scripts/" not in block)
    (shim := Path("bin/fl-sim").absolute()).parent.mkdir()
    shim.write_text(
        f'#!/bin/sh\ncase $1 in run|compare) set -- "$@" {shlex.join(flags(SMALL))};; esac\n'
        f'exec {shlex.quote(sys.executable)} -m fl_sim "$@"\n'
    )
    shim.chmod(0o755)
    path = os.pathsep.join([str(shim.parent), str(Path(sys.executable).parent), os.environ["PATH"]])
    words = ["bash", "-ec", before + re.sub("844[34]", str(free_port()), script)]
    return programs.finish(words, env=programs.environment | {"PATH": path})


@pytest.mark.engine
@pytest.mark.long
def test_the_readme_leads_from_folders_to_a_real_sites_predictions(programs):
    output = follow("README.md", programs, "python docs/tutorials/sample_scans.py\n")
    assert output.count("scans/oslo/") == len(list(Path("scans/oslo").rglob("*.png"))) > 100


@pytest.mark.engine
@pytest.mark.slow
def test_the_first_tutorial_ends_in_a_models_predictions(programs):
    output = follow("docs/tutorials/compare.md", programs)
    assert output.count("scans/oslo/three/") == len(list(Path("scans/oslo/three").iterdir()))
    assert Path("scans-comparison/report.html").exists() and Path("check/data.html").exists()


@pytest.mark.engine
@pytest.mark.slow
def test_the_tutorial_on_real_sites_spends_six_of_eight(programs):
    assert "privacy spent: epsilon 6 of 8" in follow("docs/tutorials/real-sites.md", programs)
    assert "with ε at most 6" in Path("oslo-model/model-card.md").read_text()
    assert "only the sum of all the sites' updates" in Path("oslo.log").read_text()


@pytest.mark.engine
@pytest.mark.slow
def test_the_tutorial_on_next_year_compares_the_models_on_patients_that_neither_saw(programs):
    output = follow("docs/tutorials/next-year.md", programs)
    numbers = json.loads(Path("old-against-new/evaluation.json").read_text())
    tested = {row["path"] for row in read_csv("run-2026/predictions.csv")}
    assert {row["path"] for row in read_csv("old-against-new/predictions.csv")} == tested
    assert {row["path"] for row in read_csv("run-2025/predictions.csv")} < tested
    assert numbers["checked"] and "On the same patients" in output
    assert "Descends from" in Path("model-2026/model-card.md").read_text()
    assert "tromso" in Path("check/data.html").read_text()


@pytest.mark.long
def test_the_notebooks_method_and_aggregator_do_what_it_says(programs):
    cells = json.loads((ROOT / "docs/tutorials/own-method.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    code = code.replace("common = {", f"common = {{'model_args': {TINY_VIT}, 'local_epochs': 1, ")
    output = programs.finish(
        [sys.executable, "-c", code], env=programs.environment | {"TMPDIR": "."}
    )
    report = Path(re.search("report: (.*)", output)[1])
    assert report.is_file()
    fedavg, own, both = (report.parents[1] / name for name in ("fedavg", "own", "both"))
    summaries = [json.loads((run / "summary.json").read_text()) for run in (fedavg, own, both)]
    assert re.findall(r": ([\d.]+)%", output) == [f"{s['accuracy_mean']:.1f}" for s in summaries]

    rows = read_csv(report.parents[1] / "sweep/table.csv")
    assert [bool(row["train/drift"]) for row in rows] == [False, False, True, True]
    assert float(rows[1]["bytes_up"]) < float(rows[0]["bytes_up"])
    assert rows[1]["bytes_down_training"] == rows[0]["bytes_down_training"]

    head = {"head.weight", "head.bias"}
    assert (set(private(fedavg, "c00")), set(private(own, "c00"))) == (set(), head)
    assert set(shared(fedavg)) - set(shared(own)) == head
    # The clients differ in size, so counting them equally gives another mean from round one on.
    losses = [[record["train_loss"] for record in metrics(run)] for run in (own, both)]
    assert losses[0][0] == losses[1][0] and losses[0][1] != losses[1][1]


@pytest.mark.long
def test_the_tutorial_on_segmentation_leads_from_folders_to_a_mask():
    """It runs in this process, which spares four starts of Python."""
    runpy.run_path(ROOT / "docs/tutorials/sample_masks.py")
    page = (ROOT / "docs/tutorials/segmentation.md").read_text()
    for line in re.findall(r"^fl-sim (.*)", page, re.M):
        small = flags(SMALL | {"image_size": 16, "rounds": 3}) if line.startswith("run") else []
        assert command(*shlex.split(line), *small)[0] == 0
    predicted, true = (
        np.array(Image.open(f"{at}/7.png")) for at in ("masks", "lesions/oslo/masks")
    )
    assert np.unique(predicted).tolist() == [0, 1] and dice(predicted > 0, true > 0) > 70
