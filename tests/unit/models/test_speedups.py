import copy

import pytest
import torch
from networks import mini
from torch import nn

from fl_sim.methods.fedperfix import FedPerfix
from fl_sim.models.factory import create_network
from fl_sim.models.prefix import LeanAttention
from fl_sim.models.speedups import onednn
from fl_sim.models.speedups.class_token import ClassTokenViT, use_class_token
from fl_sim.models.speedups.lean_layers import LeanPatchEmbed, use_lean_layers


def assert_same_outputs_and_gradients(fast, plain, images):
    outputs = [model(images) for model in (fast, plain)]
    for output in outputs:
        output.square().mean().backward()
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=1e-4)
    for one, other in zip(fast.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(one.grad, other.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("prefix", [None, "add", "concat"])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"qk_norm": True},
        {"qkv_bias": False, "reg_tokens": 2, "init_values": 0.5, "pre_norm": True},
    ],
)
def test_the_class_token_shortcut_equals_the_plain_computation(prefix, arguments):
    plain = FedPerfix(prefix=prefix).build(mini(**arguments)) if prefix else mini(**arguments)
    for parameter in plain.parameters():  # timm starts with no biases, and all but even attention
        nn.init.normal_(parameter, std=0.3)
    use_class_token(fast := copy.deepcopy(plain))
    assert isinstance(fast, ClassTokenViT)
    assert_same_outputs_and_gradients(fast, plain, torch.randn(4, 3, 16, 16))


@pytest.mark.parametrize(
    "arguments", [{}, {"patch_size": (4, 8), "qk_norm": True, "pre_norm": True}]
)
def test_lean_layers_equal_timms(arguments):
    use_lean_layers(fast := copy.deepcopy(plain := mini(**arguments)))
    assert isinstance(fast.patch_embed, LeanPatchEmbed)
    assert isinstance(fast.blocks[0].attn, LeanAttention)
    assert_same_outputs_and_gradients(fast, plain, torch.randn(4, 3, 16, 16))


def test_a_vit_that_pools_all_tokens_gets_no_shortcut():
    use_class_token(model := mini(global_pool="avg"))
    assert not isinstance(model, ClassTokenViT)


@pytest.mark.skipif(
    not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="PyTorch without oneDNN"
)
def test_onednn_layers_equal_pytorchs(monkeypatch):
    monkeypatch.setattr(onednn, "onednn_is_faster", lambda: True)
    plain = create_network("vit_mini", {"depth": 2}, 3, 16)
    onednn.use_onednn(fast := copy.deepcopy(plain))
    assert "OneDnn" in type(fast.blocks[0].mlp.fc1(torch.randn(16, 17, 128)).grad_fn).__name__
    assert_same_outputs_and_gradients(fast, plain, torch.randn(16, 3, 16, 16))
