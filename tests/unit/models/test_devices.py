"""Naming a GPU that PyTorch cannot use, with PyTorch's answers about it faked."""

import re

import pytest
import torch

import fl_sim
from fl_sim.models import devices
from fl_sim.models.devices import choose_device, has_kernels_for

BUILT_FOR = ["sm_75", "sm_80", "sm_90a", "sm_100", "compute_120"]


@pytest.mark.parametrize(
    ("capability", "runs"),
    [("6.1", False), ("7.0", False), ("7.5", True), ("8.9", True), ("11.0", False), ("13.0", True)],
)
def test_a_binary_serves_its_own_generation_and_ptx_every_later_one(capability, runs):
    assert has_kernels_for(*map(int, capability.split(".")), BUILT_FOR) is runs


@pytest.fixture
def gpu(monkeypatch):
    def old_driver():
        raise RuntimeError("The NVIDIA driver on your system is too old (found 11040). Please")

    def install(capability=(8, 6), starts=True):
        answers = {
            "device_count": lambda: 1,
            "is_available": lambda: starts,
            "init": old_driver,
            "get_arch_list": lambda: BUILT_FOR,
            "get_device_capability": lambda _: capability,
            "get_device_name": lambda _: "Tesla P40",
        }
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)

    devices._warn_once.cache_clear()
    return install


def test_a_gpu_that_works_is_chosen_without_a_word(gpu, caplog):
    gpu()
    assert (choose_device("auto").type, caplog.text) == ("cuda", "")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"capability": (6, 1)}, r"no kernels for the Tesla P40 \(compute capability 6.1\)"),
        ({"starts": False}, r"driver on your system is too old \(found 11040\)\)"),
    ],
)
def test_an_unusable_gpu_is_named_before_training(gpu, tiny, fault, cause, caplog):
    gpu(**fault)
    with pytest.raises(fl_sim.InputError, match=cause):
        fl_sim.run(**tiny | {"device": "cuda"})
    assert (choose_device("cpu").type, caplog.text) == ("cpu", "")
    assert [choose_device("auto").type for _ in range(2)] == ["cpu", "cpu"]
    assert len(re.findall(f"using the CPU, because .*{cause}", caplog.text)) == 1
