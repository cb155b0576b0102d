"""Workers are sized by what a job, a container or a cluster really has."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from samples import A2XP_ARGS, PREFIX_ARGS, command, flags, prepare
from timm.layers import Mlp
from torch.nn.modules.module import register_module_forward_hook

from fl_sim.engines import sizing
from fl_sim.engines.cluster import ClusterNode
from fl_sim.engines.ray import Resources
from fl_sim.engines.sizing import workers_per_gpu
from fl_sim.runs.execute.executor import Executor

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


def batches_in_rehearsal(settings):
    """List the size of each batch that reaches a network, and whether it needs gradients."""
    prepared, seen = prepare(settings), []
    client = prepared.plan.job.clients[0]

    def note(layer, inputs, output):
        if isinstance(layer, Mlp):
            seen.append((len(inputs[0]), output.requires_grad))

    for _ in range(2):  # the second time, any features are in the cache
        seen.clear()
        with register_module_forward_hook(note):
            sizing.rehearse(prepared.plan.job, client, prepared.data[client], torch.device("cpu"))
    return seen, len(prepared.data[client]["train"])


@pytest.mark.parametrize("form", ["paper", "prefix", "frame"])
def test_sizing_trains_a2xps_experts_through_the_network(tiny_a2xp, form):
    arguments = {"paper": A2XP_ARGS, "prefix": PREFIX_ARGS, "frame": {"form": "frame"}}[form]
    seen, _ = batches_in_rehearsal(tiny_a2xp | {"method_args": arguments | {"expert_steps": 2}})
    assert (tiny_a2xp["batch_size"], True) in seen


@pytest.mark.long
def test_sizing_sends_a_whole_evaluation_batch_through_the_network(each_method):
    seen, images = batches_in_rehearsal(each_method | {"clients": 2, "batch_size": 2})
    assert images > 3 * 2 and (images, False) in seen


def test_a_sweep_measures_the_gpu_once_for_each_workload_and_never_beside_workers(
    tiny, monkeypatch
):
    events = []

    def choose(plan, data):
        events.append("measured")
        return Resources(2, 1, 1)

    monkeypatch.setattr("fl_sim.runs.execute.executor.choose_resources", choose)
    executor = Executor(SimpleNamespace(close=lambda: events.append("closed")), report=None)
    for change in ({}, {"seed": 1, "lr": 0.1}, {"batch_size": 16}):
        prepared = prepare(tiny | {"partition": "iid"} | change)
        on_gpu = prepared.plan.model_copy(update={"device": "cuda"})
        executor._local_resources(replace(prepared, plan=on_gpu))
    assert events == ["measured", "closed", "measured"]
