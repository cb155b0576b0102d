import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file
from samples import A2XP_ARGS, PREFIX_ARGS, TINY_VIT, command, flags, write_classes

import fl_sim
from fl_sim.models.factory import create_network


def test_a2xps_mixer_predicts_the_target_as_the_server_scored_it(tiny_a2xp):
    summary = fl_sim.run(**tiny_a2xp | {"rounds": 4}, server_data=0.5)
    assert command("export", "run", "--out", "mixer")[0] == 0
    status, output, _ = command("predict", "mixer", Path(tiny_a2xp["data"], "toon"))
    rows = list(csv.DictReader(io.StringIO(output)))
    assert (status, list(rows[0]), len(rows)) == (0, ["path", "label", "confidence"], 24)
    assert 100 * np.mean(
        [Path(row["path"]).parent.name == row["label"] for row in rows]
    ) == pytest.approx(summary["target_accuracy"])
    assert fl_sim.load("mixer").network.route == "mixed"


def test_an_export_resizes_arrays_as_training_did(tiny):
    fl_sim.run(**tiny, image_size=16)
    command("export", "run", "--client", "c00", "--out", "model")
    model, scored = fl_sim.load("model"), load_file("run/clients/c00/predictions.safetensors")
    images = torch.stack(
        [model.preprocess(pixels) for pixels in np.load(tiny["data"])["images"][scored["indices"]]]
    )
    np.testing.assert_allclose(model(images).detach(), scored["logits"], atol=1e-5)


def test_export_refuses_frozen_weights_that_have_changed(tiny):
    def write_weights():
        save_file(create_network("vit_mini", TINY_VIT, 3, 8).state_dict(), "w.safetensors")

    write_weights()
    fl_sim.run(**tiny, method="linear-probe", partition="iid", weights="w.safetensors")
    assert command("export", "run", "--out", "model")[0] == 0
    write_weights()
    assert "have changed since the run" in command("export", "run", "--out", "other")[2]


def test_mistakes_in_exporting_and_predicting_name_their_cause(tiny):
    fl_sim.run(**tiny)
    assert command("export", "run", "--client", "c00", "--out", "model")[0] == 0
    write_classes(Path("strange"))
    for words, cause in {
        "export run --client c9 --out other": "no client 'c9'",
        "export run --out other": "give --client",
        "export run --client c00 --out model": "not an empty folder",
        "export model --client c00 --out other": "not a run folder",
        "predict run a.png": "not an exported model",
        "predict model a.png run/run.json": "2 of the 2 images",
        "onboard run --data strange --out other": "has the class 'bar'",
    }.items():
        status, output, errors = command(*words.split())
        assert (status, output) == (2, "")
        assert cause in errors


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("fedperfix", ""),
        ("fedavg", ""),
        ("fedbabu", "finetune_epochs=30"),
        ("apfl", "alpha=0.9"),
        ("a2xp", A2XP_ARGS),
        ("a2xp", PREFIX_ARGS),
    ],
)
@pytest.mark.long
def test_onboarding_reports_the_accuracy_of_the_model_that_it_writes(
    tiny, domains, method, arguments
):
    fl_sim.run(
        **tiny
        | {
            "data": domains,
            "rounds": 6,
            "lr": 0.003,
            "method": method,
            "method_args": arguments,
        }
    )
    for split, seed in (
        ("train", 50),
        ("test", 51),
    ):  # with classes that are named the other way round
        write_classes(Path("new", split), each=30, seed=seed, classes=("dot", "bar"))
    status, output, _ = command(
        "onboard", "run", *flags({"data": "new", "out": "model", "lr": 0.002})
    )
    summary = json.loads(Path("model/summary.json").read_text())
    rows = list(csv.DictReader(io.StringIO(command("predict", "model", "new/test")[1])))
    assert (status, summary["n_test"]) == (0, 60)
    assert summary["accuracy_after"] == pytest.approx(
        100 * np.mean([Path(row["path"]).parent.name == row["label"] for row in rows])
    )
    assert "before" in output
    if arguments != PREFIX_ARGS:
        assert summary["accuracy_after"] > summary["accuracy_before"]
        return
    # The head of prefix experts is fixed, and their mixer alone cannot learn classes anew.
    command("export", "run", "--out", "shared")
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("shared", "model"))
    changed = {name for name in before if (before[name] != after[name]).any()}
    assert changed == {"keys.weight", "keys.bias"}
