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


@pytest.mark.long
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
@pytest.mark.plots
@pytest.mark.long
def test_the_command_draws_in_forked_copies_the_report_that_one_process_draws(tiny):
    fl_sim.run(**tiny)
    files = [Path("run/report.html"), *Path("run/plots").iterdir()]
    drawn = [file.read_bytes() for file in files]
    for file in files:
        file.unlink()
    subprocess.run([*FL_SIM, "report", "run"], check=True)
    assert [file.read_bytes() for file in files] == drawn


@pytest.mark.long
def test_loading_and_predicting_import_nothing_that_windows_lacks():
    """Libraries choose by the platform for themselves, so only the package's own imports count."""
    script = """
import builtins, os, sys
def as_on_windows(name, scope=None, *rest, real=builtins.__import__, **more):
    if name in ("resource", "fcntl", "pwd", "grp", "termios", "tty", "pty", "syslog"):
        assert not (scope or {}).get("__name__", "").startswith("fl_sim"), name
    return real(name, scope, *rest, **more)
builtins.__import__ = as_on_windows
import torch, timm, PIL.Image
del os.sched_getaffinity
import fl_sim, fl_sim.cli
fl_sim.load(sys.argv[1])
PIL.Image.new("RGB", (8, 8)).save("one.png")
assert fl_sim.cli.main(["predict", sys.argv[1], "one.png"]) == 0
assert not {"ray", "flwr", "uvicorn"} & set(sys.modules)
"""
    subprocess.run(
        [sys.executable, "-c", script, ROOT / "tests/fixtures/format-1/model"], check=True
    )


def test_help_and_mistakes_load_no_pytorch():
    script = """
import sys
from fl_sim.cli import main
lines = ["--help", "run --help", "site -h", "run --round 3", "run --lr 0", "sweep x --sed 1", "rnu"]
assert [main(line.split()) for line in lines] == [0, 0, 0, 2, 2, 2, 2]
assert not {"torch", "flwr", "ray", "matplotlib"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
