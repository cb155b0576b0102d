"""What release 0.1.0 stored still opens, exports and resumes."""

import csv
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from processes import wait_for
from safetensors.numpy import load_file
from samples import FL_SIM, ROOT, command, metrics, resolved

import fl_sim
from fl_sim.engines.processes import free_port, is_listening

STORED = ROOT / "tests/fixtures/format-1"
DEFAULT_OUT = json.loads((STORED / "default-out.json").read_text())


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def read(path):
    return json.loads(Path(path).read_text())


def losses(summary):
    return {name: one["loss"] for name, one in summary["clients"].items()}


def default_out(line):
    presets, *options = line.split("--")
    given = dict(option.split() for option in options) | {"preset": presets.split()}
    return Path(resolved(given).out)


def test_a_finished_run_opens_exports_and_goes_on(stored):
    assert command("report", "run")[0] == 0
    assert command("export", "run", "--client", "c00", "--out", "again")[0] == 0
    for folder in ("again", "model"):
        assert fl_sim.load(folder).classes == ["0", "1", "2"]
    summary = fl_sim.run(preset="run/config.toml", data="images.npz", out="run", rounds=3)
    assert metrics("run")[:2] == metrics(STORED / "run")
    assert (summary["rounds"], summary["left_out"]) == (3, [])


@pytest.mark.parametrize("method", ["apfl", "a2xp"])
def test_an_unfinished_run_ends_as_the_release_would_have_ended_it(stored, method):
    out = f"unfinished-{method}"
    assert command("report", out)[0] == 0
    status, _, errors = command("run", f"{method}.toml", "--out", out)
    assert (status, metrics(out)[:2]) == (0, metrics(STORED / out)), errors
    expected = read(f"undisturbed-{method}.json")
    assert losses(read(f"{out}/summary.json")) == pytest.approx(losses(expected), abs=1e-4)
    assert command("export", out, "--client", "a", "--out", "exported")[0] == 0
    assert fl_sim.load("exported").classes == ["bar", "dot", "ring"]


def test_a_sweep_keeps_its_figures_and_takes_more_cells(stored):
    def table(folder):
        with Path(folder, "table.csv").open() as file:
            return list(csv.reader(file))

    assert command("report", "sweep")[0] == 0
    assert command("sweep", "grid.toml", "--out", "sweep")[0] == 0
    for old, new in zip(table(STORED / "sweep"), table("sweep"), strict=True):
        assert new[: len(old)] == old
    Path("grid.toml").write_text(Path("grid.toml").read_text() + "seed = [0, 1]\n")
    assert command("sweep", "grid.toml", "--out", "sweep")[0] == 0
    assert [row[3] for row in table("sweep")] == ["seeds", "2", "2"]
    forms = [read(plan)["job"]["settings"] for plan in Path("sweep").glob("cells/apfl*/run.json")]
    assert [one["method_args"]["apart"] for one in forms] == [False, False]


def test_a_sites_state_exports_the_model_that_the_release_exported(stored):
    status, _, errors = command("export", "kits/a", "--out", "again")
    assert (status, "warning" in errors) == (0, False)
    np.testing.assert_equal(*(load_file(f"{m}/model.safetensors") for m in ("again", "site-model")))
    assert read("again/model.json").items() >= read("site-model/model.json").items()


def test_a_server_kit_admits_a_new_site(stored):
    assert command("provision", "--sites", "c", "--out", "kits")[0] == 0
    assert read("kits/c/kit.json") == read("kits/a/kit.json") | {"name": "c"}


@pytest.mark.engine
@pytest.mark.long
def test_kits_and_site_state_carry_a_run_on(stored, programs):
    port = free_port()
    for about in Path("kits").glob("*/kit.json"):
        about.write_text(json.dumps(read(about) | {"port": port}))
    zipfile.ZipFile("domains.zip").extractall("data")
    programs.start([*FL_SIM, "serve", "kits/server"])
    wait_for(lambda: is_listening(port))
    sites = [
        programs.start([*FL_SIM, "site", f"kits/{name}", "--data", f"data/{name}", "--once"])
        for name in "ab"
    ]
    longer = {"preset": "sites.toml", "rounds": 2}
    real = fl_sim.run(**longer, federation="kits/server", out="run-on-sites")
    assert [site.wait(120) for site in sites] == [0, 0]
    simulated = fl_sim.run(
        **longer, data="data", partition="domain", target="unseen", engine="inline"
    )
    assert losses(real) == pytest.approx(losses(simulated), abs=1e-4)


@pytest.mark.parametrize("line", DEFAULT_OUT)
def test_a_released_command_finds_its_default_folder(line):
    folder = Path.cwd() / "runs" / DEFAULT_OUT[line]
    if "apfl" in line:  # its defaults have changed, so the folder counts only once it is there
        shutil.copytree(STORED / "unfinished-apfl", folder)
    assert default_out(line) == folder
