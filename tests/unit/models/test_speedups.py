import copy

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from samples import TINY_VIT, prepare
from torch import nn

from fl_sim import InputError
from fl_sim.methods.fedperfix import FedPerfix
from fl_sim.methods.registry import create_runner
from fl_sim.models.factory import create_network
from fl_sim.models.layers import layer_names
from fl_sim.models.prefix import LeanAttention, adapters
from fl_sim.models.speedups import onednn
from fl_sim.models.speedups.class_token import ClassTokenViT, use_class_token
from fl_sim.models.speedups.lean_layers import LeanPatchEmbed, use_lean_layers
from fl_sim.models.weights import load_weights
from fl_sim.protocol.plan import RoundInfo


def size(*modules):
    return sum(p.numel() for module in modules for p in module.parameters())


def mini(**arguments):
    return create_network("vit_mini", TINY_VIT | arguments, 3, 16)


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


def test_a_network_that_caches_weights_in_evaluation_is_scored_with_the_newest(tiny):
    network = {"model": "tiny_vit_5m_224", "model_args": {}, "image_size": 64}
    prepared, rng = prepare(tiny | network | {"method": "fedavg"}), np.random.default_rng(0)
    newer = prepared.initial | {
        name: rng.normal(0, 5, tensor.shape).astype("f4")
        for name, tensor in prepared.initial.items()
        if name.endswith("attention_biases")
    }
    logits = []
    for history in ([prepared.initial], [prepared.initial, newer], [newer]):
        runner = create_runner(prepared.plan.job, torch.device("cpu"))
        for weights in history:
            runner.weights.load(weights, {})
            scored = runner.evaluate(
                "c00", RoundInfo(round=1, phase="train"), prepared.data["c00"]
            )[1]
        logits.append(scored["test"].tobytes())
    assert logits[0] != logits[1] == logits[2]


def test_selecting_a_kind_of_layer_that_the_model_lacks_is_an_error():
    with pytest.raises(InputError, match="no attention layers"):
        layer_names(timm.create_model("test_resnet"), "attention")


def as_transformers(state, dinov2):
    """The same tensors under the names that Hugging Face's ViT or DINOv2 gives them."""
    out = {
        "embeddings.cls_token": state["cls_token"],
        "embeddings.position_embeddings": state["pos_embed"],
    } | ({"embeddings.mask_token": torch.zeros(1, 16)} if dinov2 else {})
    for kind in ("weight", "bias"):
        out[f"embeddings.patch_embeddings.projection.{kind}"] = state[f"patch_embed.proj.{kind}"]
        out[f"layernorm.{kind}"] = state[f"norm.{kind}"]
        for i in range(2):
            ours, theirs = f"blocks.{i}", f"encoder.layer.{i}"
            for part, tensor in zip(
                ("query", "key", "value"), state[f"{ours}.attn.qkv.{kind}"].chunk(3), strict=True
            ):
                out[f"{theirs}.attention.attention.{part}.{kind}"] = tensor.clone()
            out[f"{theirs}.attention.output.dense.{kind}"] = state[f"{ours}.attn.proj.{kind}"]
            vit = {
                "norm1": "layernorm_before",
                "norm2": "layernorm_after",
                "mlp.fc1": "intermediate.dense",
                "mlp.fc2": "output.dense",
            }
            for name, other in vit.items():
                out[f"{theirs}.{name if dinov2 else other}.{kind}"] = state[f"{ours}.{name}.{kind}"]
            for n in (1, 2) if dinov2 else ():
                out[f"{theirs}.layer_scale{n}.lambda1"] = state[f"{ours}.ls{n}.gamma"]
    return (
        out
        if dinov2
        else {f"vit.{k}": v for k, v in out.items()} | {"classifier.bias": torch.zeros(9)}
    )


@pytest.mark.parametrize("dinov2", [False, True])
def test_transformers_weights_load_into_timms_vit(dinov2):
    source, model = (mini(init_values=1.0 if dinov2 else None) for _ in range(2))
    for parameter in source.parameters():
        nn.init.normal_(parameter)
    save_file(as_transformers(source.state_dict(), dinov2), "hub.safetensors")
    load_weights(model, "hub.safetensors", "vit_mini")
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor, source.state_dict()[name]) != name.startswith("head")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("blocks.1.mlp.fc2.bias"), "missing: blocks.1.mlp.fc2.bias"),
        (lambda state: state.update(extra=torch.zeros(1)), "unexpected: extra"),
        (lambda state: state.update({"norm.bias": torch.zeros(1)}), "another shape: norm.bias"),
    ],
)
def test_a_key_that_fails_to_load_is_an_error(change, message):
    change(state := mini().state_dict())
    save_file(state, "odd.safetensors")
    with pytest.raises(InputError, match=message):
        load_weights(mini(), "odd.safetensors", "vit_mini")
