import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import PIXELS, built, vit
from PIL import Image
from safetensors.torch import save_file
from samples import command, flags, prepare, resolved

import fl_sim
from fl_sim.methods.registry import create_runner
from fl_sim.models.factory import create_network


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


def test_a_site_never_loads_a_pickle_that_the_server_names(sites, monkeypatch):
    torch.save(vit().state_dict(), "w.pth")
    with pytest.raises(fl_sim.InputError, match="never loads a pickle"):
        sites.train(weights="w.pth")
    monkeypatch.setattr(
        "fl_sim.runs.plan.defaults.is_pickle", lambda _: False
    )  # a server that does not ask
    with pytest.raises(fl_sim.InputError, match="this site loads only safetensors"):
        sites.train(weights="w.pth")
