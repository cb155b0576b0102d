"""End to end, on real Flower and Ray processes."""

import errno
import json
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from processes import wait_for
from samples import FL_SIM, ROOT, command, flags, metrics, outcome, prepare, run_config, shared

import fl_sim
from fl_sim.client import runtime
from fl_sim.engines.inline import InlineGrid

engine = pytest.mark.engine


@engine
@pytest.mark.long
def test_inline_and_one_and_two_ray_workers_give_the_same_bits(programs, tmp_path):
    """At vit_mini's full width, where the products are large enough to take every fast path."""
    settings = {"rounds": 2, "local_epochs": 1, "fraction": 0.5, "threads": 1, "device": "cpu"}
    fl_sim.run(**settings, engine="inline", out="inline")
    for workers in (1, 2):
        output = programs.finish(
            [*FL_SIM, "run", *flags(settings), "--workers", workers, "--out", f"ray{workers}"]
        )
        assert outcome(f"ray{workers}") == outcome("inline")
        assert "left" in output
        assert "mean client accuracy" in output
        assert not programs.alive()
    assert {"config.toml", "metrics.jsonl", "report.html", "summary.json"} <= {
        p.name for p in (tmp_path / "ray2").iterdir()
    }


def test_each_client_is_served_once_by_whichever_worker_claims_it(tiny, monkeypatch):
    fl_sim.run(**tiny | {"out": "alone"})
    served = []

    def counted(task, client, *rest, serve=runtime._serve):
        served.append((task.kind, task.round_info, client))
        return serve(task, client, *rest)

    # Inline, the first of three nodes to be asked finishes before the others begin.
    monkeypatch.setattr(InlineGrid, "get_node_ids", lambda _: [2, 3, 4])
    monkeypatch.setattr(runtime, "_serve", counted)
    fl_sim.run(**tiny)
    work = [one for one in served if one[0] != "check"]
    assert len(work) == len(set(work)) == 3 * (2 + 2 + 1)
    assert outcome("run") == outcome("alone")


def test_a_round_may_have_more_clients_than_a_process_may_have_open_files(tiny):
    settings = tiny | {"partition": "iid", "clients": 48, "min_samples": 2, "rounds": 1}
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 40, limits[1]))
    try:
        fl_sim.run(**settings)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(metrics("run")[0]["trained"]) == 48


@engine
@pytest.mark.slow
def test_plain_flwr_run_trains_twelve_clients_and_a2xp_with_no_federation_flags(
    programs, flower, tiny, tiny_a2xp, tmp_path
):
    for name, settings in {
        "twelve": tiny | {"clients": 12, "min_samples": 4},
        "a2xp": tiny_a2xp,
    }.items():
        config = run_config(settings | {"out": tmp_path / name})
        output = programs.finish(
            ["flwr", "run", ".", "--stream", "-c", config], cwd=ROOT, env=flower
        )
        assert (tmp_path / name / "report.html").exists(), output
        fl_sim.run(**settings | {"out": f"{name}-inline"})
        assert outcome(name) == outcome(f"{name}-inline")
    assert len(metrics("twelve")[0]["trained"]) == 12


@engine
@pytest.mark.slow
def test_flowers_clipping_acts_on_real_weights_in_a_users_own_server_app(
    programs, flower, shapes, tmp_path
):
    settings = {"data": shapes, "clients": 2, "rounds": 1, "out": tmp_path / "own"}
    config = run_config(settings | {"clipping_norm": 0.01, "noise": 0})
    output = programs.finish(
        ["flwr", "run", ROOT / "clients/own-server", "--stream", "-c", config], env=flower
    )
    assert (tmp_path / "own/shared.safetensors").exists(), output
    assert json.loads((tmp_path / "own/summary.json").read_text())["status"] == "completed"
    fl_sim.run(**settings | {"out": "plain"}, engine="inline")
    start = prepare(settings).initial

    def moved(out):
        return np.sqrt(
            sum(np.square(t.numpy() - start[name]).sum() for name, t in shared(out).items())
        )

    assert 0.005 < moved("own") <= 0.01001
    assert moved("plain") > 0.1


@engine
@pytest.mark.slow
def test_a_killed_worker_and_then_ctrl_c_still_give_the_undisturbed_result(
    programs, tiny, tmp_path
):
    cue = tmp_path / "cue"
    settings = tiny | {
        "method": "faulty:Faulty",
        "method_args": f"fault=die,once=true,cue={cue}",
        "rounds": 12,
    }
    fl_sim.run(**settings | {"out": "undisturbed"})
    cue.touch()
    run = programs.start([*FL_SIM, "run", *flags(settings | {"engine": "ray", "workers": 2})])
    wait_for(lambda: run.poll() is not None or "round  3/" in run.log.read_text())
    assert len(programs.alive()) > 6  # so that finding none below means something
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130
    assert not programs.alive()
    assert "a worker died" in run.log.read_text()
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "interrupted"
    fl_sim.run(**settings)
    assert outcome(settings["out"]) == outcome("undisturbed")


@engine
@pytest.mark.long
def test_a_worker_that_hangs_ends_in_status_1_with_the_round_uncommitted(programs, tiny):
    settings = tiny | {
        "method": "faulty:Faulty",
        "method_args": "fault=hang",
        "engine": "ray",
        "workers": 1,
    }
    output = programs.finish(
        [*FL_SIM, "run", *flags(settings), "--round-timeout", 6, "--restarts", 0], status=1
    )
    assert "round-timeout" in output
    assert [record["round"] for record in metrics(tiny["out"])] == [1]
    assert not programs.alive()


@engine
@pytest.mark.slow
def test_a_sweep_killed_outright_leaves_no_process_and_repeats_no_finished_cell(
    programs, tiny, tmp_path
):
    Path("grid.toml").write_text("[grid]\nseed = [0, 1, 2]\n")
    words = ["sweep", "grid.toml", *flags(tiny | {"rounds": 4, "engine": "ray", "workers": 1})]
    sweep = programs.start([*FL_SIM, *words])
    wait_for(
        lambda: (
            sweep.poll() is not None or len(list(tmp_path.glob("run/cells/*/metrics.jsonl"))) == 2
        )
    )
    sweep.kill()
    wait_for(lambda: not programs.alive(), 30)
    (first,) = tmp_path.glob("run/cells/*seed-0*")
    written = {path: path.stat().st_mtime_ns for path in first.rglob("*")}
    assert "1 of 3 cells are finished already" in programs.finish(
        [*FL_SIM, *words, "--engine", "inline"]
    )
    assert written == {path: path.stat().st_mtime_ns for path in first.rglob("*")}
    assert [len(metrics(cell)) for cell in tmp_path.glob("run/cells/*")] == [4] * 3


def test_a_gpu_that_no_worker_got_is_pointed_out(tiny, monkeypatch):
    monkeypatch.setattr("fl_sim.runs.plan.planning.choose_device", lambda _: torch.device("cuda"))
    assert "client-resources-num-gpus=" in command("run", *flags(tiny))[2]


@pytest.mark.long
def test_the_inline_engine_imports_no_ray_and_leaves_the_hosts_generator_alone(tiny):
    script = f"""
import gc, random, sys, fl_sim
state = random.getstate()
fl_sim.run(**{tiny!r})
assert 'ray' not in sys.modules
assert random.getstate() == state and gc.isenabled()
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_file_that_nfs_keeps_for_a_reader_stops_no_run(tiny, monkeypatch):
    def as_on_nfs(path, missing_ok=False, unlink=Path.unlink):
        if path.name.startswith(".nfs"):
            raise OSError(errno.EBUSY, "Device or resource busy")
        if path.parent.name == "exchange" and path.exists():
            path.rename(path.with_name(f".nfs{path.name}"))
        unlink(path, missing_ok=True)

    fl_sim.run(**tiny | {"out": "plain"})
    monkeypatch.setattr(Path, "unlink", as_on_nfs)
    fl_sim.run(**tiny)
    assert outcome("run") == outcome("plain")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_idle_worker_maps_no_file_of_a_round(tiny, monkeypatch):
    def mapped():
        return Path("/proc/self/maps").read_text().count(f"{tiny['out']}/exchange")

    def watched(*arguments, run_instruction=runtime.run_instruction):
        before, content = mapped(), run_instruction(*arguments)
        gains.append(mapped() - before)
        return content

    gains = []
    monkeypatch.setattr(runtime, "run_instruction", watched)
    fl_sim.run(**tiny)
    assert len(gains) > 4 and max(gains) == 0
