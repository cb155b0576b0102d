"""Devices and precision, as far as they can be checked without a GPU."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from samples import ROOT, TINY_VIT, assert_close_to_the_cpu_at_fp32, metrics, prepare, shared
from timm.models import VisionTransformer

import fl_sim
from fl_sim.methods.registry import METHODS, methods
from fl_sim.training.model_runner import ModelRunner
from fl_sim.training.speedups import Speedups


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


class Skipping(VisionTransformer):
    """A user's network, whose kernels depend on the batch."""

    def forward(self, x):
        return super().forward(x if x.mean() > 0 else -x)


def skipping(classes):
    return Skipping(img_size=8, patch_size=4, num_classes=classes, **TINY_VIT)


@dataclass(frozen=True)
class Replayed(fl_sim.Method):
    allowed_speedups = ("replay",)


@pytest.mark.parametrize(
    ("given", "is_replayed"),
    [
        ({}, True),
        ({"model": f"{__name__}:skipping", "model_args": {}}, False),
        ({"model": f"{__name__}:skipping", "model_args": {}, "method": Replayed}, True),
    ],
)
def test_a_users_network_is_a_cuda_graph_only_if_their_method_asks(
    tiny, given, is_replayed, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    job = prepare(tiny | {"method": "fedavg"} | given).plan.job
    speedups = Speedups(methods.create(job.settings), job, torch.device("cuda"), enabled=True)
    assert (speedups.cuda_graphs is not None) == is_replayed


def test_a_lost_cuda_context_stops_a_simulation_and_leaves_no_client_out(tiny, monkeypatch):
    Path("cue").touch()
    settings = tiny | {"method": "faulty:Faulty", "method_args": f"cue={Path('cue').absolute()}"}
    monkeypatch.setattr("fl_sim.client.runtime.has_lost_cuda_context", lambda: True)
    with pytest.raises(fl_sim.RunError, match="the GPU failed, and needs a new process: Zero"):
        fl_sim.run(**settings)
    assert [record["left_out"] for record in metrics("run")] == [{}]
    Path("cue").unlink()
    assert fl_sim.run(**settings)["left_out"] == []


@pytest.mark.long
def test_no_tensor_is_on_the_wrong_device_in_any_method(shapes, domains):
    """It runs apart, since a device can be added to PyTorch only once, and never be removed."""
    script = ROOT / "tests/support/second_device.py"
    done = subprocess.run([sys.executable, script, shapes, domains], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert set(METHODS) <= set(done.stdout.split())
