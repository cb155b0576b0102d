"""Each command loads only what it uses, and an engine that started early is kept if it suits."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from samples import FL_SIM, ROOT

import fl_sim
from fl_sim.engines.ray import RayEngine, Resources

HEAVY = {"torch", "timm", "flwr", "ray", "matplotlib", "scipy", "sklearn", "opacus"}


def loaded_by(*words):
    script = "import sys, fl_sim.cli\nassert not fl_sim.cli.main(sys.argv[1:])\nprint(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, *map(str, words)], text=True)
    return HEAVY.intersection(output.splitlines()[-1].split())


def test_checking_data_and_predicting_load_only_what_they_use(domains):
    assert loaded_by("data", "--data", domains, "--partition", "domain", "--json") == set()
    assert loaded_by("data", "--data", domains) == {"matplotlib"}
    assert loaded_by("predict", ROOT / "tests/fixtures/format-1/model", domains) == {
        "torch",
        "timm",
    }


@pytest.mark.engine
def test_workers_that_started_early_are_kept_if_they_are_enough_and_fit():
    with closing(RayEngine("", Resources(4, 1))) as engine:
        wanted = [Resources(4, 1), Resources(3, 1, room=4), Resources(3, 1, room=3)]
        wanted += [Resources(5, 1, room=8), Resources(4, 2, room=8), Resources(4, 1, 1, room=8)]
        assert [engine.takes(one) for one in wanted] == [True, True, False, False, False, False]


@pytest.mark.report
def test_the_command_draws_in_forked_copies_the_report_that_one_process_draws(tiny):
    fl_sim.run(**tiny)
    files = [Path("run/report.html"), *Path("run/plots").iterdir()]
    drawn = [file.read_bytes() for file in files]
    for file in files:
        file.unlink()
    subprocess.run([*FL_SIM, "report", "run"], check=True)
    assert [file.read_bytes() for file in files] == drawn
