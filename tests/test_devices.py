"""Devices and precision. The GPU tests need no Ray and no data: pytest tests/test_devices.py"""

import pytest
import torch
from samples import A2XP_ARGS, metrics, prepare, shared

import fl_sim
from fl_sim.engines.sizing import choose_resources
from fl_sim.methods.registry import METHODS
from fl_sim.methods.workbench import Workbench
from fl_sim.plan import Turn

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
ARGUMENTS = {"a2xp": A2XP_ARGS, "meta-prompt": "head_rounds=1,expert_steps=2"}


@pytest.fixture(params=METHODS)
def settings(request, tiny):
    return tiny | {
        "partition": "iid",
        "method": request.param,
        "method_args": ARGUMENTS.get(request.param, ""),
    }


def test_training_stays_on_its_device_and_never_waits_for_a_value(settings):
    """The meta device refuses to mix with the CPU's tensors, and has no values to read."""
    prepared = prepare(settings | {"augment": "crop", "image_size": 16})
    bench = Workbench(prepared.plan.job, torch.device("meta"))
    for name, phase in bench.phases.items():
        object.__setattr__(phase, "reuse", None)  # its key is a checksum of values
        trainer = bench.train("c00", Turn(round=1, phase=name), prepared.data["c00"])
        assert trainer._images_seen > 0
        assert trainer._loss_sum.is_meta


def assert_close_to_the_cpu_at_fp32(settings, tolerance, **change):
    settings = settings | {"optimizer": "sgd"}
    fl_sim.run(**settings | {"out": "plain"})
    assert not fl_sim.run(**settings | change)["left_out"]
    torch.testing.assert_close(shared("run"), shared("plain"), atol=tolerance, rtol=0)
    losses = [[record["train_loss"] for record in metrics(out)] for out in ("run", "plain")]
    assert losses[0] == pytest.approx(losses[1], abs=tolerance)
    return losses


def test_bf16_on_the_cpu_is_close_to_fp32(settings):
    rounded, exact = assert_close_to_the_cpu_at_fp32(settings, 0.05, precision="bf16")
    assert rounded != exact


@pytest.mark.slow
def test_a_compiled_model_is_close_to_the_plain_one(tiny):
    assert_close_to_the_cpu_at_fp32(tiny | {"batch_size": 100}, 1e-4, compile=True)


@gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 5e-3), ("bf16", 0.05)])
def test_a_gpu_is_close_to_the_cpu(settings, precision, tolerance):
    assert_close_to_the_cpu_at_fp32(settings, tolerance, device="cuda", precision=precision)


@gpu
def test_gpu_memory_stays_flat_over_rounds(tiny, monkeypatch):
    used = []
    monkeypatch.setattr(
        "fl_sim.runs.progress.Progress.show", lambda *_: used.append(torch.cuda.memory_allocated())
    )
    fl_sim.run(**tiny | {"method": "apfl", "device": "cuda", "rounds": 10})
    assert max(used[5:]) <= max(used[:5])


@gpu
def test_workers_are_sized_by_a_measurement_on_the_gpu(tiny):
    prepared = prepare(tiny | {"device": "cuda"})
    resources = choose_resources(prepared.plan, prepared.data)
    assert resources.gpus == torch.cuda.device_count()
    assert 1 <= resources.workers <= 3
