import copy

import pytest
import torch
from networks import mini
from torch import nn

from fl_sim.methods.fedperfix import FedPerfix
from fl_sim.models.factory import create_network
from fl_sim.models.prefix import adapters


def size(*modules):
    return sum(p.numel() for module in modules for p in module.parameters())


def test_parameter_counts_are_the_papers():
    with torch.device("meta"):
        vit = create_network("vit_small_patch16_224", {}, 1000, 224)
        assert size(vit) == 22_050_664
        assert size(vit.blocks[0].attn) == 591_360
        added = adapters(FedPerfix().build(vit))
        assert size(added[0]) == 295_936
        assert size(*added) == 3_551_232
        assert size(create_network("vit_mini", {}, 100, 32)) == 833_252


def test_prefix_attention_equals_the_gated_mixture_of_two_attentions():
    """Equations 3 and 4 of FedPerfix's supplement."""
    torch.manual_seed(0)
    layer = FedPerfix(hidden=5, prefix="concat").build(mini()).blocks[0].attn.double()
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    z = torch.randn(7, 16, dtype=torch.float64)
    q, k, v = (z @ layer.qkv.weight.T + layer.qkv.bias).split(16, dim=1)
    down, up = layer.adapter.down, layer.adapter.up
    p_k, p_v = (1.5 * (torch.tanh(z @ down.weight.T + down.bias) @ up.weight.T + up.bias)).split(
        16, dim=1
    )
    heads = []
    for h in (slice(0, 8), slice(8, 16)):
        own, prefixed = q[:, h] @ k[:, h].T / 8**0.5, q[:, h] @ p_k[:, h].T / 8**0.5
        gate = (prefixed.exp().sum(1) / (prefixed.exp().sum(1) + own.exp().sum(1)))[:, None]
        heads.append((1 - gate) * own.softmax(1) @ v[:, h] + gate * prefixed.softmax(1) @ p_v[:, h])
    torch.testing.assert_close(layer(z[None])[0], layer.proj(torch.cat(heads, dim=1)))


@pytest.mark.parametrize(
    "arguments", [{}, {"qk_norm": True, "qkv_bias": False, "init_values": 0.5}]
)
def test_prefixes_at_scale_zero_leave_timms_vit_as_it_was(arguments):
    plain, images = mini(**arguments), torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(
        FedPerfix(scale=0).build(copy.deepcopy(plain))(images), plain(images)
    )


def test_depth_counts_from_the_last_block():
    model = FedPerfix(depth=1).build(mini())
    assert [hasattr(block.attn, "adapter") for block in model.blocks] == [False, True]
