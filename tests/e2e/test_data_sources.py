import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import command, flags, outcome, split_of, table, write_classes, write_domains

import fl_sim


def write_rotated(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, "PNG", exif=exif)


SAVERS = [
    ("scan (1) é.PNG", lambda image, path: image.convert("RGBA").save(path, "PNG")),
    ("[b].Bmp", lambda image, path: image.save(path, "BMP")),
    ("c.TIFF", lambda image, path: image.convert("CMYK").save(path, "TIFF")),
    ("d.webp", lambda image, path: image.save(path, lossless=True)),
    ("e.png", lambda image, path: image.quantize(256, Image.Quantize.MAXCOVERAGE).save(path)),
    ("f.png", write_rotated),
]


def test_a_messy_copy_of_a_folder_trains_to_the_same_bits(tiny, domains, tmp_path):
    messy = tmp_path / "export [2024] é" / "unpacked"
    for number, path in enumerate(sorted(Path(domains).rglob("*.png"))):
        label = path.parent.name.upper() if path.parts[-3] == "photo" else path.parent.name
        (folder := messy / path.parts[-3] / label).mkdir(parents=True, exist_ok=True)
        name, save = SAVERS[number % len(SAVERS)]
        save(Image.open(path), folder / f"{999 - number} {name}")
    for junk in (
        "art/bar/.DS_Store",
        "art/bar/._1.png",
        "art/dot/Thumbs.db",
        "notes.txt",
        "__MACOSX/art/bar/1.png",
    ):
        (messy / junk).parent.mkdir(parents=True, exist_ok=True)
        (messy / junk).write_text("junk")
    (messy / "art/New folder").mkdir()
    fl_sim.run(**tiny | {"data": domains, "out": "clean"})
    for data in (messy.parent, shutil.make_archive("zipped", "zip", messy)):
        status, _, errors = command("run", *flags(tiny | {"data": data, "out": "messy"}))
        assert status == 0
        assert "skipped 5 files" in errors
        assert outcome("messy") == outcome("clean")
        shutil.rmtree("messy")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_folder_named_in_a_windows_encoding_is_the_same_class(tiny, tmp_path):
    write_classes(tmp_path / "data/a", classes=("bénin", "mole"))
    write_classes(tmp_path / "data/b", seed=1, classes=(os.fsdecode(b"b\xe9nin"), "mole"))
    assert split_of(data="data", clients=2).classes == ("bénin", "mole")
    assert fl_sim.run(**tiny | {"data": "data"})["status"] == "completed"


def test_medmnist_loads_through_its_package_and_pools_its_splits_unless_told(tiny):
    rng = np.random.default_rng(0)
    sizes = {"train": 40, "val": 8, "test": 12}
    np.savez(
        "breastmnist.npz",
        **{
            f"{s}_images": rng.integers(256, size=(n, 28, 28), dtype=np.uint8)
            for s, n in sizes.items()
        },
        **{f"{s}_labels": rng.integers(2, size=(n, 1)) for s, n in sizes.items()},
    )
    settings = {"data": "breastmnist", "data_root": ".", "clients": 1}
    assert split_of(**settings).classes == ("malignant", "normal, benign")
    for keep, expected in ((False, [45, 0, 15]), (True, [40, 8, 12])):
        assert (
            list(map(len, split_of(**settings, keep_splits=keep).clients["c00"].values()))
            == expected
        )
    assert fl_sim.run(**tiny | settings)["status"] == "completed"


def test_damaged_images_can_be_listed_and_left_out(tiny):
    write_domains(Path("data"))
    clean = fl_sim.run(**tiny | {"data": "data", "out": "clean"})
    for name in ("art/bar/a.png", "toon/only damaged/b.jpg", "toon/ring/c.png"):
        Path("data", name).parent.mkdir(exist_ok=True)
        Path("data", name).write_bytes(b"\x89PNG")
    assert "`skip-unreadable`" in command("run", *flags(tiny | {"data": "data"}))[2]
    status, _, errors = command("run", *flags(tiny | {"data": "data"}), "--skip-unreadable")
    assert status == 0
    assert "skipped 3 of the 99 images" in errors and "toon/ring/c.png: not a PNG" in errors
    assert outcome("run")["tensors"] == outcome("clean")["tensors"]
    warnings = json.loads(Path("run/summary.json").read_text())["warnings"]
    assert len(warnings) == len(clean["warnings"]) + 2
    assert "3 of the 99" in warnings[0] and "1 of the 4 classes" in warnings[1]
    command("export", "run", "--client", "c00", "--out", "model")
    assert command("predict", "model", "data/art")[0] == 2
    assert command("predict", "model", "data/art", "--skip-unreadable")[1].count(".png") == 24
    Path("split.csv").write_text("index,client\n0,a")
    with pytest.raises(fl_sim.InputError, match="would shift"):
        split_of(data="data", skip_unreadable=True, partition="split.csv")


def test_every_run_says_what_it_takes_for_its_classes(tiny, domains):
    errors = command("run", *flags(tiny | {"data": domains, "partition": "domain"}))[2]
    counts = "72 training, 0 validation and 24 test images"
    assert f"{counts}, in 3 classes: bar (32), dot (32), ring (32)" in errors


def test_an_image_with_no_id_is_a_patient_of_its_own_and_patients_are_counted(tiny):
    rows = [(f"{n}.png", n % 2, f"L{n // 4}" if n % 6 else "") for n in range(24)]
    words = ["--data", table("path,label,group", rows), "--clients", 2, "--min-samples", 1]
    _, output, errors = command("data", *words, "--partition", "iid")
    assert "patients: 10" in output and "4 images have no patient's id" in errors
    assert "patients: 10" in command("run", *words, "--engine", "inline", "--rounds", 1)[2]
    assert "patients: not named" in command("data", "--data", tiny["data"], "--clients", 2)[1]
