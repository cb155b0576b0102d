"""Pretrained weights, as people have them."""

import argparse
import json
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import timm
import torch
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError
from PIL import Image
from safetensors.torch import save_file
from samples import TINY_VIT, command, flags, prepare, resolved
from unit.models.test_speedups import as_transformers

import fl_sim
from fl_sim.data.preprocessing import Preprocessor
from fl_sim.methods.registry import create_runner, methods
from fl_sim.models import locations
from fl_sim.models.factory import create_network, preprocessing
from fl_sim.models.weights import load_weights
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


def prefixed(prefix, state):
    return {prefix + name: tensor.clone() for name, tensor in state.items()}


def built(**given):
    settings = resolved({"method": "fedavg"} | given)
    job = make_job(settings, ("a", "b"), ("c",), settings.image_size)
    return build_model(methods.create(settings), job).eval(), settings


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


@pytest.mark.parametrize(
    ("model", "arguments", "sides"),
    [
        ("deit_tiny_distilled_patch16_224", {"depth": 1}, (64, 32)),
        ("eva02_tiny_patch14_224", {"depth": 1}, (56, 28)),
        ("beit_base_patch16_224", {"depth": 1, "embed_dim": 24}, (64, 32)),
        ("swin_tiny_patch4_window7_224", {"depths": [2, 1], "embed_dim": 12}, (56, 32)),
    ],
)
def test_other_transformers_load_at_another_size_and_train(tiny, model, arguments, sides):
    source = create_network(model, arguments, 10, sides[0])
    save_file(source.state_dict(), "w.safetensors")
    given = {
        "model": model,
        "model_args": arguments,
        "weights": "w.safetensors",
        "image_size": sides[1],
    }
    assert torch.equal(built(**given)[0].patch_embed.proj.weight, source.patch_embed.proj.weight)
    summary = fl_sim.run(
        **tiny | given | {"rounds": 1, "lr": 1e-6}, method="fedrep", head_init="closed-form"
    )
    assert (summary["rounds"], summary["left_out"]) == (3, [])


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


def write_timm_folder():
    Path("model").mkdir()
    arguments = {"depth": 1, "embed_dim": 24}
    save_file(
        create_network("vit_tiny_patch16_224", arguments, 5, 32).state_dict(),
        "model/model.safetensors",
    )
    config = {
        "architecture": "vit_tiny_patch16_224",
        "model_args": arguments,
        "pretrained_cfg": PIXELS,
    }
    Path("model/config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("weights", ["model", "./model/", "model/model.safetensors"])
def test_a_downloaded_folder_brings_its_network_and_its_normalization(tiny, weights):
    write_timm_folder()
    given = tiny | {"model_args": "", "weights": weights, "image_size": 32, "method": "closed-form"}
    status, _, errors = command("run", *flags(given))
    assert (status, "mean (0.1, 0.2, 0.3), std (0.4, 0.5, 0.6)" in errors) == (0, True), errors
    command("export", "run", "--out", "exported")
    assert json.loads(Path("exported/model.json").read_text())["preprocessing"] == PIXELS | {
        "side": 32
    }
    assert resolved(given | {"mean": "0.5", "out": "other"}).mean == (0.5, 0.5, 0.5)


def test_a_run_that_began_without_the_configuration_keeps_its_normalization(tiny):
    write_timm_folder()
    shutil.move("model/config.json", "aside.json")
    given = {
        "model": "vit_tiny_patch16_224",
        "model_args": "depth=1,embed_dim=24",
        "image_size": 32,
    }
    settings = tiny | given | {"weights": "model/model.safetensors"}
    assert "no normalization was found" in command("run", *flags(settings))[2]
    shutil.move("aside.json", "model/config.json")
    status, _, errors = command("run", *flags(settings | {"rounds": 3}))
    assert (status, "mean (0.5, 0.5, 0.5)" in errors) == (0, True)


@pytest.fixture
def hub(monkeypatch):
    """A repository someone/model, in Transformers' form, behind a mock of the hub's client."""
    Path("hub").mkdir()
    source = vit(mlp_ratio=2)
    save_file(as_transformers(source.state_dict(), dinov2=False), "hub/model.safetensors")
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    config = {"model_type": "vit", "patch_size": 4, "image_size": 8, "layer_norm_eps": 1e-6}
    Path("hub/config.json").write_text(json.dumps(sizes | config))
    Path("hub/preprocessor_config.json").write_text(
        json.dumps({f"image_{k}": v for k, v in PIXELS.items()})
    )
    monkeypatch.setattr(locations, "hf_hub_download", lambda _, name: str(Path("hub", name)))
    return source


@pytest.mark.parametrize(
    "given",
    [
        {"weights": "someone/model"},
        {"weights": "hf-hub:someone/model"},
        {
            "model": "hf_hub:someone/model",
            "preset": "closed-form",
            "method": "fedavg",
            "image_size": 8,
        },
        {
            "weights": "someone/model",
            "model": "vit_tiny_patch16_224",
            "image_size": 8,
            "model_args": "embed_dim=16,depth=2,patch_size=4,mlp_ratio=2",
        },
    ],
)
def test_any_transformers_vit_is_built_from_its_config(hub, given):
    (network, settings), images = built(**given), torch.randn(2, 3, 8, 8)
    assert torch.equal(features(network, images), features(hub, images))
    assert list(settings.mean) == PIXELS["mean"]


@pytest.mark.parametrize(("side", "averaged"), [(112, True), (224, False), (448, False)])
def test_positions_are_averaged_for_images_smaller_than_usual(hub, side, averaged):
    settings = resolved({"weights": "someone/model", "image_size": side})
    assert settings.model_args["antialias_positions"] is averaged


@pytest.mark.parametrize("source", ["shapes", "domains"])
def test_images_are_resized_as_the_weights_say_in_training_and_in_an_export(
    hub, tiny, source, request
):
    Path("hub/preprocessor_config.json").write_text('{"resample": 3, "do_normalize": false}')
    given = {"weights": "someone/model", "image_size": 16, "method": "fedavg"}
    settings = tiny | given | {"data": request.getfixturevalue(source)}
    fl_sim.run(**settings)
    command("export", "run", "--out", "model")
    prepared = prepare(settings)
    runner, data = create_runner(prepared.plan.job, torch.device("cpu")), prepared.data["c00"]
    index = data["test"].indices[0]
    if source == "shapes":
        image = Image.fromarray(np.load(settings["data"])["images"][index])
    else:
        image = Image.open(Path(settings["data"], data["test"].cache.describe(index)))
    bicubic, bilinear = (
        torch.from_numpy(np.array(image.resize((16, 16), kind))).permute(2, 0, 1) / 255
        for kind in (Image.Resampling.BICUBIC, Image.Resampling.BILINEAR)
    )
    seen = runner.loader(data, "test").images(np.array([0]))[0]
    assert (seen - bicubic).abs().mean() < 0.002 < 0.02 < (seen - bilinear).abs().mean()
    assert torch.equal(fl_sim.load("model").preprocess(image), seen)


def test_offline_a_repository_whose_weights_alone_were_fetched_still_loads(hub, monkeypatch):
    monkeypatch.setattr(
        locations, "hf_hub_download", Mock(side_effect=LocalEntryNotFoundError("offline"))
    )
    cached = {"model.safetensors": "hub/model.safetensors"}
    monkeypatch.setattr(locations, "try_to_load_from_cache", lambda _, name: cached.get(name))
    network, _ = built(
        weights="someone/model", model_args=TINY_VIT | {"mlp_ratio": 2}, image_size=8
    )
    assert torch.equal(network.cls_token, hub.cls_token)


def test_a_gated_repository_says_so(tiny, monkeypatch):
    monkeypatch.setattr(
        locations, "hf_hub_download", Mock(side_effect=GatedRepoError("403", response=Mock()))
    )
    with pytest.raises(fl_sim.InputError, match=r"is gated\.\nAsk for access"):
        prepare(tiny | {"weights": "someone/gated"})


@pytest.mark.parametrize(
    "given",
    [
        {"weights": "timm/vit_base_patch16_clip_224.openai"},
        {"weights": "pretrained", "model": "vit_base_patch16_clip_224.openai"},
        {"weights": "timm/vit_base_patch16_clip_224.openai", "model": "vit_base_patch16_clip_224"},
    ],
)
def test_openais_clip_gets_the_gelu_that_it_was_trained_with(given):
    settings = resolved(given)
    network = create_network(settings.model, settings.model_args | {"depth": 1}, 2, 32)
    x = torch.linspace(-3, 3, 7)
    torch.testing.assert_close(network.blocks[0].mlp.act(x), x * torch.sigmoid(1.702 * x))


def test_a_site_never_loads_a_pickle_that_the_server_names(sites, monkeypatch):
    torch.save(vit().state_dict(), "w.pth")
    with pytest.raises(fl_sim.InputError, match="never loads a pickle"):
        sites.train(weights="w.pth")
    monkeypatch.setattr(
        "fl_sim.runs.plan.defaults.is_pickle", lambda _: False
    )  # a server that does not ask
    with pytest.raises(fl_sim.InputError, match="this site loads only safetensors"):
        sites.train(weights="w.pth")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repository", "side"),
    [
        ("facebook/dinov2-small", 224),
        ("facebook/dinov2-small", 112),
        ("google/vit-base-patch16-224", 224),
    ],
)
@torch.no_grad()
def test_features_are_those_of_transformers_own_classes(repository, side, monkeypatch):
    """It downloads both repositories, and needs `pip install transformers`."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setenv("USE_HUB_KERNELS", "0")  # the reference is its plain PyTorch code
    transformers = pytest.importorskip("transformers")
    pixels = torch.randint(256, (2, side, side, 3), dtype=torch.uint8).numpy()
    processor = transformers.AutoImageProcessor.from_pretrained(repository)
    inputs = processor(list(pixels), do_resize=False, do_center_crop=False, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(repository)(**inputs).last_hidden_state[:, 0]
    sampled = {"antialias_positions": False} if side < 224 else {}
    network, settings = built(weights=repository, image_size=side, model_args=sampled)
    images = Preprocessor(preprocessing(settings, side), torch.device("cpu"))(pixels)
    torch.testing.assert_close(features(network, images), expected, atol=2e-4, rtol=1e-3)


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


def test_weights_that_bring_no_configuration_are_told_how_many_heads_are_assumed(tiny):
    model = {"model": "vit_tiny_patch16_224", "model_args": {"depth": 1}, "image_size": 16}
    torch.save(create_network(model["model"], {"depth": 1}, 0, 16).state_dict(), "w.pth")
    warnings = prepare(tiny | model | {"weights": "w.pth", "lr": 1e-5}).plan.warnings
    assert any("3 attention heads" in one and "`num_heads`" in one for one in warnings)
