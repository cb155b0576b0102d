"""Miniatures of the foundation models that docs/pretrained.md lists, in their published layouts."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from foundation_models import IMAGENET, MODELS, SIZES, write_model
from huggingface_hub.errors import RemoteEntryNotFoundError
from networks import built, features
from safetensors.torch import load_file, save_file
from samples import PREFIX_ARGS, command, outcome, resolved, shared

import fl_sim
from fl_sim.export.onnx_file import to_onnx
from fl_sim.models.factory import create_network, mlp_ratio
from fl_sim.models.prefix import add_prefixes


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_its_features_are_its_own_librarys_and_it_trains_a_head_and_lora(tiny, name):
    given, own_features = write_model(name)
    network, settings = built(**given)
    images = torch.randn(3, 3, 8, 8)
    with torch.no_grad():
        torch.testing.assert_close(
            features(network, images), own_features(images), atol=2e-5, rtol=0
        )
    assert list(settings.mean) == IMAGENET["mean"]

    given = tiny | given | {"partition": "iid", "rounds": 1}
    assert fl_sim.run(**given | {"method": "closed-form", "out": "head"})["left_out"] == []
    assert fl_sim.run(**given | {"method": "lora", "method_args": "rank=2"})["left_out"] == []
    factors = [tensor for key, tensor in shared("run").items() if key.endswith("lora_b")]
    assert len(factors) == 2 and all(factor.any() for factor in factors)
    assert_exports_what_was_scored(given)


def assert_exports_what_was_scored(settings, client="c00"):
    assert command("export", "run", "--client", client, "--out", "model")[0] == 0
    stored = load_file(f"run/clients/{client}/predictions.safetensors")
    model, images = fl_sim.load("model"), np.load(settings["data"])["images"][stored["indices"]]
    logits = model(torch.stack([model.preprocess(image) for image in images]))
    torch.testing.assert_close(logits, stored["logits"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["DINOv3 of timm", "Virchow2"])
def test_it_takes_prefixes_and_prefix_experts(tiny, domains, name):
    given = tiny | write_model(name)[0] | {"rounds": 1, "partition": "iid"}
    fl_sim.run(**given, method="fedperfix-prefix-only", method_args="hidden=4")
    assert_exports_what_was_scored(given)
    experts = {"data": domains, "partition": "domain", "target": "toon", "out": "experts"}
    summary = fl_sim.run(**given | experts, method="a2xp", method_args=PREFIX_ARGS)
    assert summary["left_out"] == [] and shared("experts")["experts.0.up"].any()


@torch.no_grad()
def test_a_prefix_on_dinov3_is_the_same_as_adding_it_to_the_keys_and_values_before_rotation():
    given, reference = write_model("DINOv3 of timm")
    network = add_prefixes(built(**given)[0], torch.nn.Linear, 1.5, "add", None)
    for ours, theirs in zip(network.blocks, reference.blocks, strict=True):
        ours.attn.adapter.bias.zero_()
        theirs.attn.qkv.weight[16:] += 1.5 * ours.attn.adapter.weight
    images = torch.randn(3, 3, 8, 8)
    torch.testing.assert_close(features(network, images), reference(images), atol=2e-5, rtol=0)


def test_packed_swiglu_weights_are_told_the_arguments_that_load_them():
    given, own_features = write_model("UNI2-h")
    arguments = {key: item for key, item in given["model_args"].items() if "mlp" not in key}
    with pytest.raises(fl_sim.InputError, match="add model-args mlp_layer=") as raised:
        built(**given | {"model_args": arguments})
    added = dict(re.findall(r"(mlp_\w+)=([\w.]*\w)", str(raised.value)))
    arguments |= added | {"mlp_ratio": float(added["mlp_ratio"])}
    network, images = built(**given | {"model_args": arguments})[0], torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(features(network, images), own_features(images))


def test_an_mlp_has_the_width_that_its_configuration_gives():
    pairs = [(hidden, width) for width in (49, 1152, 1280) for hidden in range(1, 6000)]
    assert all(int(width * mlp_ratio(hidden, width)) == hidden for hidden, width in pairs)


@pytest.mark.long
def test_shards_are_found_by_any_of_them_and_are_all_checked(tiny):
    given, own_features = write_model("MedSigLIP")
    *_, last = shards = sorted(Path("weights").glob("*.safetensors"))
    assert len(shards) > 2
    network, images = built(**given | {"weights": str(last)})[0], torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(features(network, images), own_features(images))

    settings = tiny | given | {"partition": "iid", "method": "linear-probe"}
    fl_sim.run(**settings | {"rounds": 1})
    save_file({key: tensor + 1 for key, tensor in load_file(last).items()}, last)
    with pytest.raises(fl_sim.InputError, match="weights"):
        fl_sim.run(**settings)
    last.unlink()
    with pytest.raises(fl_sim.InputError, match=f"{last.name} does not exist"):
        fl_sim.run(**settings | {"out": "incomplete"})


@pytest.mark.long
def test_a_repositorys_shards_are_downloaded_and_a_site_reads_them_from_its_kit(sites, monkeypatch):
    _, own_features = write_model("MedSigLIP")

    def download(repository, name):
        if not Path("weights", name).exists():
            raise RemoteEntryNotFoundError.__new__(RemoteEntryNotFoundError)
        Path("fetched").mkdir(exist_ok=True)
        return shutil.copy(Path("weights", name), "fetched")

    monkeypatch.setattr("fl_sim.models.locations.hf_hub_download", download)
    network, images = built(weights="someone/model")[0], torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(features(network, images), own_features(images))
    summary = sites.train(weights=str(Path("weights").absolute()), model_args={}, method="lora")
    assert summary["left_out"] == []


def test_timms_interpolation_is_used_but_a_run_keeps_the_one_that_it_began_with(tiny):
    given = (
        tiny
        | write_model("Virchow")[0]
        | {"partition": "iid", "method": "linear-probe", "image_size": 16}
    )
    assert resolved(given).interpolation == "bicubic"
    assert resolved({"weights": "timm/vit_tiny_patch16_224"}).interpolation == "bicubic"

    config = Path("weights/config.json")
    whole = config.read_text()
    config.write_text(whole.replace('"interpolation"', '"unread"'))
    fl_sim.run(**given | {"rounds": 1})
    fl_sim.run(**given | {"out": "bilinear"})
    config.write_text(whole)
    fl_sim.run(**given)
    assert outcome("run") == outcome("bilinear")


@pytest.mark.long
def test_a_run_that_began_without_open_clips_network_keeps_its_own(tiny):
    given = (
        tiny
        | write_model("OpenCLIP with QuickGELU")[0]
        | {"partition": "iid", "method": "linear-probe"}
    )
    given |= {"model": "vit_base_patch16_clip_224", "model_args": SIZES, "image_size": 8}
    assert resolved(given).model_args["act_layer"] == "quick_gelu"

    config = Path("weights/open_clip_config.json")
    whole = config.read_text()
    config.write_text(json.dumps({"preprocess_cfg": IMAGENET | {"interpolation": "bilinear"}}))
    fl_sim.run(**given | {"rounds": 1})
    config.write_text(whole)
    assert fl_sim.run(**given)["rounds"] == 2
    assert "act_layer" not in resolved(given).model_args


def test_a_model_too_large_for_onnx_is_refused_before_any_conversion():
    with torch.device("meta"):
        network = create_network("vit_huge_patch14_224", {}, 2, 224)
    with pytest.raises(fl_sim.InputError, match=r"at most 2 GB.* take 2\.5 GB"):
        to_onnx(network, SimpleNamespace(settings={}))
