import json

import torch
from safetensors.torch import save_file
from samples import TINY_VIT, resolved

from fl_sim.methods.registry import methods
from fl_sim.models.factory import create_network
from fl_sim.runs.plan.planning import make_job
from fl_sim.training.model_building import build_model

PIXELS = {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}


def vit(**arguments):
    network = create_network("vit_mini", TINY_VIT | arguments, 3, 8)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return network.eval()


def features(network, images):
    return network.eval().forward_head(network.forward_features(images), pre_logits=True)


def built(**given):
    settings = resolved({"method": "fedavg"} | given)
    job = make_job(settings, ("a", "b"), ("c",), settings.image_size)
    return build_model(methods.create(settings), job).eval(), settings


def mini(**arguments):
    return create_network("vit_mini", TINY_VIT | arguments, 3, 16)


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


def write_repository(folder):
    """Write a ViT as Transformers saves one, and return that network."""
    folder.mkdir()
    source = vit(mlp_ratio=2)
    save_file(as_transformers(source.state_dict(), dinov2=False), folder / "model.safetensors")
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    config = {"model_type": "vit", "patch_size": 4, "image_size": 8, "layer_norm_eps": 1e-6}
    (folder / "config.json").write_text(json.dumps(sizes | config))
    preprocessing = {f"image_{key}": value for key, value in PIXELS.items()}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return source
