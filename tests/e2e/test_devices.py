"""Devices and precision, as far as they can be checked without a GPU."""

import pytest
import torch
from samples import assert_close_to_the_cpu_at_fp32, metrics, prepare, shared

import fl_sim
from fl_sim.methods.registry import create_runner
from fl_sim.protocol.plan import RoundInfo
from fl_sim.training.model_runner import ModelRunner


def test_training_stays_on_its_device_and_never_waits_for_a_value(each_method):
    """The meta device refuses to mix with the CPU's tensors, and has no values to read."""
    if each_method["method"] == "closed-form":
        pytest.skip("it trains nothing, and takes its sums in float64 on the CPU")
    prepared = prepare(each_method | {"augment": "crop", "image_size": 16})
    runner = create_runner(prepared.plan.job, torch.device("meta"))
    runner._feature_cache = lambda *_: None  # its key is a checksum of values
    for name in runner.phases:
        trainer, _ = runner.train("c00", RoundInfo(round=1, phase=name), prepared.data["c00"])
        assert trainer._images_seen > 0
        assert trainer._loss_sum.is_meta


def test_bf16_on_the_cpu_is_close_to_fp32(each_method):
    rounded, exact = assert_close_to_the_cpu_at_fp32(each_method, 0.05, precision="bf16")
    assert rounded != exact


@pytest.mark.slow
def test_a_compiled_model_is_close_to_the_plain_one(tiny):
    assert_close_to_the_cpu_at_fp32(tiny | {"batch_size": 100}, 1e-4, compile=True)


def test_a_method_with_no_repeatable_kernel_starts_again_without_them(tiny, monkeypatch, caplog):
    def as_on_a_gpu(runner, *arguments, start=ModelRunner.__init__, **options):
        start(runner, *arguments, **options)
        runner._chooses_kernels = True

    settings = tiny | {"method": "faulty:Unrepeatable"}
    fl_sim.run(**settings | {"out": "plain"})
    assert "will vary" not in caplog.text
    monkeypatch.setattr(ModelRunner, "__init__", as_on_a_gpu)
    fl_sim.run(**settings)
    assert caplog.text.count("will vary") == 1
    assert "put_ does not have a deterministic" in caplog.text
    assert [record["repeatable"] for record in metrics("run")] == [False, False]
    torch.testing.assert_close(shared("run"), shared("plain"), atol=0, rtol=0)
    assert not torch.are_deterministic_algorithms_enabled()
