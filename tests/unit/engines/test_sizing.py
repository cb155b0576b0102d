"""Workers are sized by what a job, a container or a cluster really has."""

import pytest
from samples import command, flags, prepare

from fl_sim.engines import sizing
from fl_sim.engines.cluster import ClusterNode
from fl_sim.engines.ray import Resources
from fl_sim.engines.sizing import workers_per_gpu

GIB = 2**30
HEAD, GPU_NODE = ClusterNode(8, 0, 64 * GIB), ClusterNode(4, 2, 64 * GIB)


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


def test_clients_per_gpu_follow_the_measured_memory():
    gib = 2**30
    assert [workers_per_gpu(free * gib, 5 * gib) for free in (4, 24, 80)] == [1, 3, 8]
