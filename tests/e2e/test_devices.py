"""Devices and precision, as far as they can be checked without a GPU."""

import pytest
import torch
from samples import assert_close_to_the_cpu_at_fp32, metrics, shared

import fl_sim
from fl_sim.training.model_runner import ModelRunner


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
