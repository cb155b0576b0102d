"""Miniatures of foundation models, saved as they are published, by their own libraries' classes.

Each function writes a folder. It returns the settings that the manual gives for the real model,
and a function from normalized images to the features that the model's own library computes.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file
from timm.layers import SwiGLUPacked

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
SIZES = {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 4}
TRANSFORMERS_SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 37,
}
VISION = TRANSFORMERS_SIZES | {"patch_size": 4, "image_size": 8}
TEXT = TRANSFORMERS_SIZES | {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 1}


def randomized(network):
    torch.manual_seed(0)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return network.eval()


def packed_vit(name, **arguments):
    layers = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}
    return randomized(timm.create_model(name, **layers, **arguments))


def virchow(folder, registers=0):
    arguments = SIZES | {"img_size": 8, "init_values": 1e-5, "num_classes": 0, "mlp_ratio": 5.375}
    arguments |= {"global_pool": "", "dynamic_img_size": True, "reg_tokens": registers}
    network = packed_vit("vit_huge_patch14_224", **arguments)
    save_file(network.state_dict(), folder / "model.safetensors")
    pretrained = {"tag": f"virchow_v{2 if registers else 1}", "input_size": [3, 8, 8]}
    pretrained |= IMAGENET | {"interpolation": "bicubic"}
    config = {"architecture": "vit_huge_patch14_224", "model_args": arguments}
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": pretrained}))

    def features(images):
        tokens = network(images)
        return torch.cat([tokens[:, 0], tokens[:, 1 + registers :].mean(1)], dim=-1)

    return {}, features


def uni2_h(folder):
    arguments = SIZES | {"init_values": 1e-5, "mlp_ratio": 5.375, "reg_tokens": 8}
    arguments["no_embed_class"] = True
    network = packed_vit("vit_giant_patch14_224", img_size=8, num_classes=0, **arguments)
    torch.save(network.state_dict(), folder / "pytorch_model.bin")
    arguments["mlp_layer"] = "SwiGLUPacked"
    given = {"model": "vit_giant_patch14_224", "model_args": arguments, "image_size": 8}
    return given | IMAGENET, network


def retfound(folder):
    """An MAE's checkpoint, which its authors load loosely into a ViT that pools the mean."""
    create = partial(timm.create_model, "vit_large_patch16_224", img_size=8, num_classes=0, **SIZES)
    stored = randomized(create()).state_dict()
    stored |= {"mask_token": torch.ones(1, 1, 8), "decoder_embed.weight": torch.ones(8, 16)}
    torch.save({"model": stored, "args": argparse.Namespace(lr=1)}, folder / "RETFound.pth")
    network = create(global_pool="avg").eval()
    assert network.load_state_dict(stored, strict=False).missing_keys == [
        "fc_norm.weight",
        "fc_norm.bias",
    ]
    given = {"model": "vit_large_patch16_224", "model_args": SIZES | {"global_pool": "avg"}}
    return given | IMAGENET | {"image_size": 8}, network


def timm_dinov3(folder):
    name, arguments = "vit_small_patch16_dinov3_qkvb", SIZES | {"global_pool": "token"}
    network = randomized(timm.create_model(name, num_classes=0, **arguments))
    save_file(network.state_dict(), folder / "model.safetensors")
    pretrained = IMAGENET | {"input_size": [3, 8, 8]}
    config = {"architecture": name, "model_args": arguments, "pretrained_cfg": pretrained}
    (folder / "config.json").write_text(json.dumps(config))
    return {}, network


def from_transformers(folder, kind, shard_bytes=10**9, **config):
    import transformers

    configuration = getattr(transformers, f"{kind}Config")(**config)
    model = randomized(getattr(transformers, f"{kind}Model")(configuration))
    model.save_pretrained(folder, max_shard_size=shard_bytes)
    preprocessing = {f"image_{key}": value for key, value in IMAGENET.items()}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    vision = model.vision_model if "vision_config" in config else model
    return {}, lambda images: vision(pixel_values=images).pooler_output


def open_clip(folder, vision, quick_gelu=False, file="open_clip_model.safetensors"):
    from open_clip import CLIP

    text = {"context_length": 4, "vocab_size": 9, "width": 16, "heads": 2, "layers": 1}
    config = {"embed_dim": 12, "vision_cfg": vision, "text_cfg": text, "quick_gelu": quick_gelu}
    model = randomized(CLIP(**config))
    save = save_file if file.endswith(".safetensors") else torch.save
    save(model.state_dict(), folder / file)
    described = {"model_cfg": config, "preprocess_cfg": IMAGENET}
    (folder / "open_clip_config.json").write_text(json.dumps(described))
    if "timm_model_name" in vision:
        return {}, model.visual.trunk
    model.visual.proj = None
    return {}, model.visual


TOWER = {"image_size": 8, "patch_size": 4, "width": 16, "head_width": 8, "layers": 2}
TIMM_TOWER = {
    "image_size": 8,
    "timm_model_name": "vit_base_patch16_224",
    "timm_model_kwargs": SIZES | {"img_size": 8},
}
BOTH_TOWERS = {"vision_config": VISION, "text_config": TEXT}
DINOV3 = partial(from_transformers, kind="DINOv3ViT", **VISION)
MODELS = {
    "Virchow": virchow,
    "Virchow2": partial(virchow, registers=4),
    "UNI2-h": uni2_h,
    "RETFound": retfound,
    "DINOv3 of timm": timm_dinov3,
    "DINOv3": partial(DINOV3, num_register_tokens=4),
    "DINOv3 gated": partial(DINOV3, use_gated_mlp=True, hidden_act="silu", rope_theta=50.0),
    "DINOv3 7B": partial(DINOV3, query_bias=False, value_bias=False, shard_bytes=4000),
    "CLIP": partial(from_transformers, kind="CLIP", **BOTH_TOWERS),
    "CLIP vision": partial(from_transformers, kind="CLIPVision", **VISION),
    "MedSigLIP": partial(from_transformers, kind="Siglip", shard_bytes=9000, **BOTH_TOWERS),
    "SigLIP vision": partial(from_transformers, kind="SiglipVision", **VISION),
    "OpenCLIP": partial(open_clip, vision=TOWER),
    "OpenCLIP with QuickGELU": partial(open_clip, vision=TOWER, quick_gelu=True),
    "BiomedCLIP": partial(
        open_clip, vision=TIMM_TOWER | {"timm_pool": ""}, file="open_clip_pytorch_model.bin"
    ),
    "OpenCLIP with mean pooling": partial(open_clip, vision=TIMM_TOWER),
}


def write_model(name, folder="weights"):
    folder = Path(folder).absolute()
    folder.mkdir()
    settings, features = MODELS[name](folder)
    return {"weights": str(folder), "model_args": {}} | settings, features
