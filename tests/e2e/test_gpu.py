"""On a CUDA GPU. They need no data, and scripts/gpu-check runs them."""

import gc
from importlib.util import find_spec

import pytest
import torch
from masks import SEGMENTING, write_sites
from samples import (
    FL_SIM,
    PREFIX_ARGS,
    TINY_RESNET,
    assert_close_to_the_cpu_at_fp32,
    command,
    flags,
    outcome,
    prepare,
)

import fl_sim
from fl_sim.engines.sizing import choose_resources

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

# With 257 tokens, several of the GPU's threads add to each of attention's gradients.
MANY_TOKENS = {
    "device": "cuda",
    "image_size": 64,
    "model_args": {"embed_dim": 128, "depth": 2, "num_heads": 2, "patch_size": 4},
}


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(replay(graph)))
    return seen


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 5e-3), ("bf16", 0.05)])
def test_a_gpu_is_close_to_the_cpu(each_method, precision, tolerance, caplog):
    assert_close_to_the_cpu_at_fp32(each_method, tolerance, device="cuda", precision=precision)
    assert "deterministic" not in caplog.text


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "change",
    [
        {"method": "fedperfix", "augment": "crop"},
        {"method": "fedrep", "optimizer": "sgd", "momentum": 0.9},
        {"method": "fedbabu"},
        {"method": "ditto"},
        {"model_args": MANY_TOKENS["model_args"] | {"drop_path_rate": 0.3, "drop_rate": 0.1}},
        {"method": "fedbn", **TINY_RESNET},
    ],
    ids=["fedperfix", "fedrep", "fedbabu", "ditto", "dropout", "resnet"],
)
def test_replayed_steps_give_the_bits_of_plain_ones(tiny, change, precision, replays, monkeypatch):
    settings = tiny | MANY_TOKENS | {"precision": precision, "batch_size": 5} | change
    fl_sim.run(**settings)
    assert replays
    replays.clear()
    monkeypatch.setattr("fl_sim.models.speedups.cuda_graphs._has_room", lambda: False)
    fl_sim.run(**settings | {"out": "plain"})
    assert not replays
    assert outcome("run") == outcome("plain")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("method", ["fedperfix", "apfl", "faulty:FaultyLocal"])
def test_resuming_is_exact(tiny, method, precision):
    settings = tiny | MANY_TOKENS | {"method": method, "precision": precision}
    if method.startswith("faulty"):
        settings["method_args"] = "round=0"  # a user's method, with no fault
    fl_sim.run(**settings | {"rounds": 3, "out": "whole"})
    for rounds in (1, 3):
        fl_sim.run(**settings | {"rounds": rounds})
    assert outcome("run") == outcome("whole")


@pytest.mark.engine
@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")
def test_ray_workers_that_share_a_gpu_give_the_inline_engines_bits(tiny, programs):
    settings = tiny | MANY_TOKENS | {"precision": "bf16"}
    fl_sim.run(**settings | {"out": "inline"})
    programs.finish([*FL_SIM, "run", *flags(settings | {"engine": "ray", "workers": 2})])
    assert outcome("run") == outcome("inline")


@pytest.mark.parametrize("method", ["fedperfix", "apfl"])
def test_memory_stays_flat_over_rounds(tiny, method, monkeypatch):
    used = []
    monkeypatch.setattr(
        "fl_sim.runs.execute.progress.Progress.show",
        lambda *_: used.append(torch.cuda.memory_allocated()),
    )
    fl_sim.run(**tiny | {"method": method, "device": "cuda", "rounds": 10})
    assert max(used[5:]) <= max(used[:5])


def test_workers_are_sized_by_a_measurement(tiny, monkeypatch):
    peaks = []
    monkeypatch.setattr(
        "fl_sim.engines.sizing.workers_per_gpu", lambda free, peak: peaks.append(peak) or 1
    )
    prepared = prepare(tiny | {"device": "cuda"})
    resources = choose_resources(prepared.plan, prepared.data)
    assert resources.gpus == torch.cuda.device_count()
    assert resources.workers <= resources.gpus
    assert peaks[0] > sum(tensor.nbytes for tensor in prepared.initial.values())


def test_running_out_of_memory_names_the_setting_to_lower(tiny):
    gc.collect()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**27
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        status, _, errors = command("run", *flags(tiny | MANY_TOKENS | {"image_size": 512}))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert status == 1
    assert "ran out of memory" in errors
    assert "`batch-size`" in errors


@pytest.mark.slow
def test_a_compiled_model_is_close_to_the_plain_one(tiny):
    assert_close_to_the_cpu_at_fp32(tiny | {"batch_size": 100}, 5e-3, device="cuda", compile=True)


@pytest.mark.parametrize("arguments", [PREFIX_ARGS, {"form": "frame"}], ids=["prefix", "frame"])
def test_sizing_measures_the_training_of_a2xps_experts(tiny_a2xp, arguments, monkeypatch):
    peaks = []
    monkeypatch.setattr(
        "fl_sim.engines.sizing.workers_per_gpu", lambda free, peak: peaks.append(peak) or 1
    )
    settings = tiny_a2xp | MANY_TOKENS | {"image_size": 128, "method_args": arguments}
    prepared = prepare(settings)
    choose_resources(prepared.plan, prepared.data)
    assert peaks[0] > settings["batch_size"] * prepared.plan.activation_bytes / 2


@pytest.mark.engine
@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")
def test_a_worker_whose_cuda_context_died_is_replaced(tiny, programs, tmp_path):
    (cue := tmp_path / "cue").touch()
    settings = tiny | {"device": "cuda", "engine": "ray", "workers": 1, "method": "faulty:Faulty"}
    arguments = f"fault=context,once=true,cue={cue}"
    output = programs.finish([*FL_SIM, "run", *flags(settings), "--method-args", arguments])
    assert "Restarting the engine" in output
    assert outcome("run")["summary"]["left_out"] == []


@pytest.mark.parametrize(
    "change",
    [
        {"backbone_lr": 0},
        {"method": "fedperfix", "augment": "crop,flip-rotate"},
        {"method": "lora", "method_args": "depth=1", "precision": "bf16"},
        {"method": "lora", "epsilon": 8},
    ],
    ids=["frozen", "fedperfix", "bf16", "dp-sgd"],
)
def test_segmentation_resumes_exactly_and_predicts(change, caplog):
    settings = SEGMENTING | {"data": write_sites("data") / "all.csv", "device": "cuda"} | change
    fl_sim.run(**settings | {"out": "whole"})
    if "epsilon" not in change:  # its noise depends on the number of rounds
        for rounds in (1, 2):
            fl_sim.run(**settings | {"rounds": rounds})
        assert outcome("run") == outcome("whole")
    assert "deterministic" not in caplog.text
    assert command("export", "whole", "--client", "a", "--out", "model")[0] == 0
    assert command("predict", "model", "data/a/images", "--out", "masks")[0] == 0


@pytest.mark.parametrize(
    "change",
    [
        {"task": "segmentation", "columns": "bag=group"},
        {"columns": "label=sex,bag=group"},
        {"columns": "label=sex,bag=group", "pooling": "attention"},
    ],
    ids=["masks", "mean", "attention"],
)
def test_bags_on_a_gpu_are_close_to_the_cpu(change):
    data = {"data": write_sites("data", each=24) / "all.csv", "task": "single-label"}
    assert_close_to_the_cpu_at_fp32(SEGMENTING | data | change, 5e-3, device="cuda")
