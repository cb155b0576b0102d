"""Pretrained weights, as people have them."""

import argparse
import os
from pathlib import Path

import pytest
import timm
import torch
from networks import as_transformers, features, mini, vit
from safetensors.torch import save_file
from samples import TINY_VIT, prepare
from torch import nn

import fl_sim
from fl_sim import InputError
from fl_sim.models.weights import load_weights


def prefixed(prefix, state):
    return {prefix + name: tensor.clone() for name, tensor in state.items()}


@pytest.mark.parametrize(
    ("file", "wrap"),
    [
        ("w.pth", dict),
        ("w.bin", lambda state: prefixed("module.", state)),
        ("w.ckpt", lambda state: {"epoch": 3, "state_dict": prefixed("model.backbone.", state)}),
        (
            "w.pt",
            lambda state: {
                "model": state,
                "args": argparse.Namespace(lr=1),
                "optimizer": {0: torch.ones(1)},
            },
        ),
        ("w.safetensors", lambda state: prefixed("_orig_mod.", state)),
        (
            "w.safetensors",
            lambda state: prefixed("encoder.", state) | {"projector.weight": torch.ones(1)},
        ),
        ("w.safetensors", lambda state: prefixed("vit_model.", as_transformers(state, False))),
        (
            "mae.safetensors",
            lambda state: state | prefixed("decoder_", state) | {"mask_token": torch.ones(1)},
        ),
    ],
)
def test_a_wrapped_checkpoint_loads_whole(file, wrap):
    source, network, images = vit(), vit(), torch.randn(2, 3, 8, 8)
    (save_file if file.endswith("safetensors") else torch.save)(wrap(source.state_dict()), file)
    load_weights(network, file, "vit_mini")
    assert torch.equal(features(network, images), features(source, images))


def test_one_channel_weights_see_a_grey_image_as_they_did():
    source = timm.models.VisionTransformer(img_size=8, patch_size=4, in_chans=1, **TINY_VIT)
    save_file(source.state_dict(), "grey.safetensors")
    load_weights(network := vit(), "grey.safetensors", "vit_mini")
    grey = torch.randn(2, 1, 8, 8)
    torch.testing.assert_close(
        features(network, grey.expand(-1, 3, -1, -1)), features(source, grey)
    )


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "remedy"),
    [
        (lambda: {"model": vit().state_dict(), "hook": Payload()}, "save only `model.state_dict"),
        (
            lambda: {"student": vit().state_dict(), "teacher": vit().state_dict()},
            "'student.', 'teacher.'",
        ),
        (lambda: vit(global_pool="avg").state_dict(), "global_pool=avg"),
        (lambda: vit(init_values=0.1).state_dict(), "init_values=1"),
        (lambda: vit(reg_tokens=4).state_dict(), "with registers"),
        (
            lambda: (
                vit().state_dict()
                | {"dist_token": torch.ones(1), "pos_embed": torch.ones(1, 6, 16)}
            ),
            "distilled DeiT",
        ),
        (lambda: timm.create_model("test_resnet").state_dict(), "`pretrained` for this model"),
        (lambda: vit(embed_dim=32, depth=3).state_dict(), "width 32 and depth 3"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_with_its_remedy(content, remedy):
    torch.save(content(), "w.pth")
    with pytest.raises(fl_sim.InputError, match=remedy):
        load_weights(vit(), "w.pth", "vit_mini")
    assert not Path("ran").exists()


def test_resampled_patches_are_a_warning(tiny):
    save_file(vit(patch_size=2).state_dict(), "w.safetensors")
    assert "patches of 2 pixels" in prepare(tiny | {"weights": "w.safetensors"}).plan.warnings[0]


def test_a_teacher_whose_blocks_are_in_chunks_loads():
    source, loaded = vit(), vit()
    state = {name.replace("blocks.", "blocks.0."): one for name, one in source.state_dict().items()}
    torch.save({"teacher": prefixed("backbone.", state)}, "teacher.pth")
    load_weights(loaded, str(Path("teacher.pth").absolute()), "vit_mini")
    images = torch.randn(2, 3, 8, 8)
    assert torch.equal(features(loaded, images), features(source, images))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (
            lambda path: path.write_text("version https://git-lfs.example/spec/v1"),
            "Git LFS pointer",
        ),
        (lambda path: path.write_text("<!DOCTYPE html><p>Sign in"), "is a web page"),
        (lambda path: torch.save({"folder": path}, path), "also holds a pathlib"),
        (lambda path: torch.save([1, 2], path), "holds no named tensors"),
    ],
)
def test_a_refused_checkpoint_is_told_its_true_cause(write, cause):
    write(path := Path("w.pth").absolute())
    with pytest.raises(fl_sim.InputError, match=cause):
        load_weights(vit(), str(path), "vit_mini")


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
