"""Workers are sized by what a job, a container or a cluster really has."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest
from samples import ROOT, command, flags, outcome, prepare

import fl_sim
from fl_sim.client import runtime
from fl_sim.engines import sizing
from fl_sim.engines.cluster import ClusterNode
from fl_sim.engines.ray import Resources
from fl_sim.utils import resource_limits as allotment

GIB = 2**30
HEAD, GPU_NODE = ClusterNode(8, 0, 64 * GIB), ClusterNode(4, 2, 64 * GIB)


@pytest.fixture
def machine(monkeypatch):
    """Writes files under a root of its own, on a machine of 64 GiB."""
    monkeypatch.setattr(allotment, "ROOT", Path("root"))
    memory = allotment.psutil.virtual_memory()._replace(total=64 * GIB)
    monkeypatch.setattr(allotment.psutil, "virtual_memory", lambda: memory)
    for name in ("CPUS_PER_TASK", "CPUS_ON_NODE", "MEM_PER_NODE", "MEM_PER_CPU"):
        monkeypatch.delenv(f"SLURM_{name}", raising=False)

    def write(groups, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (files | {"proc/self/cgroup": groups}).items():
            Path("root", name).parent.mkdir(parents=True, exist_ok=True)
            Path("root", name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("groups", "files", "cores", "gib"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, float("inf"), 64),
        ("0::/", {"cpu.max": "150000 100000", "memory.max": 4 * GIB}, 1.5, 4),
        (
            "0::/job/step",
            {"job/memory.max": 8 * GIB, "job/step/memory.max": "max"},
            float("inf"),
            8,
        ),
        (
            "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": 300000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 2 * GIB,
            },
            3,
            2,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, float("inf"), 64),
    ],
)
def test_control_groups_of_either_version_limit_cores_and_memory(
    machine, groups, files, cores, gib
):
    machine(groups, files)
    assert (allotment.allotted_cores(), allotment.usable_memory()) == (cores, gib * GIB)


def test_slurms_allocation_limits_them_too(machine, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "3")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "2048")
    assert (allotment.allotted_cores(), allotment.usable_memory()) == (3, 6 * GIB)


def test_a_larger_model_gets_fewer_workers_in_the_same_memory(machine, tiny, monkeypatch):
    machine("0::/", {"memory.max": 10 * GIB})
    monkeypatch.setattr(sizing, "usable_cores", lambda: 64)
    given = tiny | {"clients": 2, "partition": "iid", "batch_size": 64}
    small = prepare(given | {"clients": 8})
    large = prepare(given | {"model": "vit_small_patch16_224", "model_args": {}, "clients": 1})
    assert sizing.choose_resources(small.plan, small.data).workers == 8
    # By Korthikanti et al.'s count, a block keeps 17 numbers for each of a token's dimensions.
    assert large.plan.activation_bytes == pytest.approx(12 * 197 * 384 * 17 * 4, rel=0.2)
    assert 3.5 * GIB < sizing.worker_bytes(large.plan) < 5.5 * GIB


@pytest.mark.parametrize(
    ("given", "nodes", "expected"),
    [
        ({"device": "cuda"}, [HEAD, GPU_NODE], Resources(2, 1, 2, "head:1", 1)),
        ({"device": "auto", "workers": 4}, [HEAD, GPU_NODE], Resources(4, 1, 2, "head:1")),
        ({"device": "cpu"}, [HEAD, GPU_NODE], Resources(8, 1, 0, "head:1", 1)),
        ({"device": "auto"}, [ClusterNode(16, 0, 2 * GIB)], Resources(2, 1, 0, "head:1", 8)),
    ],
)
def test_a_clusters_workers_follow_its_nodes_and_not_the_launcher(tiny, given, nodes, expected):
    given |= {"engine": "ray", "ray_address": "head:1", "clients": 8, "partition": "iid"}
    plan = prepare(tiny | given).plan
    plan = plan.model_copy(update={"device": sizing.cluster_device(plan.settings, nodes)})
    assert sizing.cluster_resources(plan, nodes) == expected


def test_cuda_on_a_cluster_without_gpus_is_refused(tiny, monkeypatch):
    monkeypatch.setattr("fl_sim.runs.execute.executor.cluster_nodes", lambda _: [HEAD])
    monkeypatch.setattr("fl_sim.launcher.start_early", lambda *_: None)
    given = {"engine": "ray", "ray_address": "head:1", "device": "cuda"}
    status, _, errors = command("run", *flags(tiny | given))
    assert (status, "no node of the Ray cluster declares" in errors) == (2, True)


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

    def watched(*arguments, perform=runtime.perform):
        before, content = mapped(), perform(*arguments)
        gains.append(mapped() - before)
        return content

    gains = []
    monkeypatch.setattr(runtime, "perform", watched)
    fl_sim.run(**tiny)
    assert len(gains) > 4 and max(gains) == 0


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
