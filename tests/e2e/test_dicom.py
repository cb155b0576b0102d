import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from dicom_scans import saved, scan, write_scans
from PIL import Image
from samples import ROOT, command, split_of

import fl_sim
from fl_sim.runs.folder import RunFolder

CT = {"RescaleSlope": 1, "RescaleIntercept": -1000}
WINDOW = {"WindowCenter": 128, "WindowWidth": 256}


def test_a_site_whose_images_lose_their_contrast_is_named(sites):
    shutil.rmtree("data")
    for name, tags in {"a": WINDOW, "b": {"Modality": "CT"}, "c": WINDOW}.items():
        write_scans(Path("data", name), **CT, **tags)
    simulated = split_of(data="data", partition="domain").warnings
    assert "24 CT images have no window" in simulated[0]
    assert simulated[1].startswith("the images of b typically span under 32")
    assert simulated[1] in sites.train()["warnings"]
    assert not any("grey" in text for text in sites.train(window="40,400", out="again")["warnings"])


def test_an_export_decodes_as_its_run_did(tiny):
    write_scans(Path("data"), **CT, **WINDOW, VOILUTFunction="SIGMOID")
    ways = {"window": {"window": "40,400"}, "linear": {"dicom_decoding": "linear"}, "standard": {}}
    seen = set()
    for name, given in ways.items():
        settings = tiny | {"data": "data", "method": "fedavg", "clients": 1, "out": name} | given
        fl_sim.run(**settings)
        command("export", name, "--out", f"{name}-model")
        pixels = split_of(**settings).clients["c00"]["train"].cache.pixels[0]
        image = fl_sim.load(f"{name}-model").preprocess("data/a/0.dcm")
        torch.testing.assert_close(image, torch.tensor(pixels).permute(2, 0, 1) / 127.5 - 1)
        seen.add(pixels.tobytes())
    assert len(seen) == 3
    assert json.loads(Path("window-model/model.json").read_text())["format"] == 2


def test_what_release_0_1_stored_keeps_its_decoding(tiny):
    saved(scan(np.full((8, 8), 1000), **CT, **WINDOW, VOILUTFunction="SIGMOID"), "black.dcm")
    Image.new("L", (8, 8)).save("black.png")
    model = fl_sim.load(ROOT / "tests/fixtures/format-1/model")
    assert torch.equal(model.preprocess("black.dcm"), model.preprocess("black.png"))

    write_scans(Path("data"), **CT, **WINDOW, VOILUTFunction="SIGMOID")
    settings = tiny | {"data": "data", "clients": 1}
    fl_sim.run(**settings, dicom_decoding="linear")
    plan = json.loads((file := RunFolder(Path("run")).plan_file).read_text())
    del plan["job"]["settings"]["dicom_decoding"]  # as that release wrote it
    file.write_text(json.dumps(plan))
    assert fl_sim.run(**settings | {"rounds": 3})["rounds"] == 3
    with pytest.raises(fl_sim.InputError, match="dicom-decoding"):
        fl_sim.run(**settings | {"rounds": 4}, dicom_decoding="standard")
