import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from samples import PREFIX_ARGS, command

import fl_sim


@pytest.mark.parametrize(
    "change",
    [
        {"method": "fedperfix", "method_args": "hidden=4", "target": ""},
        {"method": "lora", "method_args": "", "target": ""},
        {},
        {"method_args": PREFIX_ARGS},
    ],
    ids=["fedperfix", "lora", "a2xp", "prefix experts"],
)
@pytest.mark.long
def test_onnx_runtime_gives_the_exported_logits(tiny_a2xp, change):
    fl_sim.run(**tiny_a2xp | change, partition="domain", mean="0.4,0.5,0.6", std=0.25)
    whose = ["--client", "art"] if change.get("method") == "fedperfix" else []
    assert command("export", "run", "--out", "model", "--onnx", *whose)[0] == 0
    session, model = onnxruntime.InferenceSession("model/model.onnx"), fl_sim.load("model")
    told = {
        key: json.loads(one) for key, one in session.get_modelmeta().custom_metadata_map.items()
    }
    files, pixels = sorted(Path(tiny_a2xp["data"]).glob("toon/*/*.png")), told["preprocessing"]
    images = np.stack([Image.open(file).resize((pixels["side"],) * 2) for file in files]) / 255
    images = ((images - pixels["mean"]) / pixels["std"]).transpose(0, 3, 1, 2).astype(np.float32)
    expected = model(torch.stack([model.preprocess(file) for file in files])).detach().numpy()
    assert told["classes"] == model.classes and expected.std(axis=0).min() > 1e-3
    np.testing.assert_allclose(session.run(["logits"], {"images": images})[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    "words", [("export", "run", "--out", "m", "--onnx"), ("run", "--tensorboard")]
)
def test_a_missing_extra_is_named_with_its_install_command(words, monkeypatch):
    monkeypatch.setattr("fl_sim.utils.imports.find_spec", lambda _: None)
    status, _, errors = command(*words, *["--engine", "inline"] * (words[0] == "run"))
    assert status == 2 and f"pip install '.[{words[-1][2:]}]'" in errors
