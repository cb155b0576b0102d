import hashlib
import http.server
import io
import json
import os
import pickle
import shutil
import struct
import sys
import threading
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import (
    CLASSES,
    command,
    flags,
    outcome,
    split_of,
    write_classes,
    write_domains,
    write_npz,
)

import fl_sim
from fl_sim.data.decoding.grey_levels import Greys
from fl_sim.data.decoding.images import decode
from fl_sim.utils import limits

RAMP = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4


def decoded(image, form, bit_depth=16, **options):
    image.save(file := io.BytesIO(), form, **options)
    return np.asarray(decode(io.BytesIO(file.getvalue()), Greys(bit_depth)).image)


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


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_and_never_clipped(form):
    assert np.array_equal(
        decoded(Image.fromarray(RAMP.astype(np.uint16) * 257), form)[..., 0], RAMP
    )
    twelve = Image.fromarray((RAMP * (4095 / 255)).round().astype(np.uint16))
    assert np.array_equal(decoded(twelve, form, bit_depth=12)[..., 0], RAMP)
    with pytest.raises(Exception, match="outside the 0 to 255"):
        decoded(twelve, form, bit_depth=8)


def test_dark_sixteen_bit_images_are_pointed_out(tmp_path):
    write_classes(tmp_path / "data")
    Image.fromarray(RAMP.astype(np.uint16) * 16).save(tmp_path / "data/bar/deep.png")
    assert "Set bit-depth = 12" in split_of(data="data", clients=2).warnings[0]


def test_a_cmyk_jpeg_keeps_its_colours():
    assert (
        abs(
            decoded(Image.new("RGB", (8, 8), (200, 40, 90)).convert("CMYK"), "JPEG")
            - np.array([200, 40, 90])
        ).max()
        < 4
    )


def test_mixed_sizes_are_resized_and_a_missing_class_shifts_no_label(tmp_path):
    write_classes(tmp_path / "data/a", side=50)
    write_classes(tmp_path / "data/b", classes=("dot", "ring"), side=9)
    (tmp_path / "data/b/bar").mkdir()
    split = split_of(data="data", partition="domain")
    assert (split.classes, split.image_size) == (CLASSES, 32)
    assert set(split.clients["b"]["train"].labels(split.classes)) == {1, 2}


@pytest.mark.parametrize("layout", ["{split}/{domain}", "{domain}/{split}"])
def test_existing_split_folders_are_honoured(tmp_path, layout):
    for domain in ("a", "b"):
        for seed, (split, each) in enumerate({"Train": 5, "val": 1, "test": 2, "full": 6}.items()):
            if split != "full" or layout.startswith("{domain}"):
                write_classes(
                    tmp_path / "data" / layout.format(split=split, domain=domain),
                    each,
                    seed,
                    ("car", "train"),
                )
    assert json.loads(command("data", "--data", "data", "--partition", "domain", "--json")[1]) == {
        "classes": ["car", "train"],
        "clients": {domain: {"n_train": 10, "n_val": 2, "n_test": 4} for domain in "ab"},
    }


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_folder_named_in_a_windows_encoding_is_the_same_class(tiny, tmp_path):
    write_classes(tmp_path / "data/a", classes=("bénin", "mole"))
    write_classes(tmp_path / "data/b", seed=1, classes=(os.fsdecode(b"b\xe9nin"), "mole"))
    assert split_of(data="data", clients=2).classes == ("bénin", "mole")
    assert fl_sim.run(**tiny | {"data": "data"})["status"] == "completed"


def test_a_changed_file_invalidates_the_cache_and_an_unchanged_one_is_not_decoded(
    tmp_path, monkeypatch
):
    def pixels():
        return split_of(data="data", clients=2).clients["c00"]["train"].cache.pixels[0].copy()

    write_classes(tmp_path / "data")
    assert pixels().any()
    Image.new("RGB", (8, 8)).save("data/bar/0.png")
    assert not pixels().any()
    monkeypatch.setattr("fl_sim.data.sources.image_files.decode", None)
    assert not pixels().any()


def test_the_data_command_shows_duplicates_missing_classes_and_untested_clients(tmp_path):
    write_classes(tmp_path / "data/a/train")
    write_classes(tmp_path / "data/a/test", each=2, seed=1)
    write_classes(tmp_path / "data/b/train", seed=2, classes=("bar", "dot"))
    shutil.copy("data/a/train/bar/3.png", "data/a/test/bar/copy.png")
    status, output, errors = command(
        "data", "--data", "data", "--partition", "domain", "--out", "check"
    )
    assert status == 0
    assert "a/train/bar/3.png (a, train), a/test/bar/copy.png (a, test)" in output
    assert output.splitlines()[3].split() == ["b", "16", "0", "0", "ring"]
    assert "no test images, and get no accuracy: b" in errors
    assert Path("check/data.html").read_text().count("<img") == 4  # the split, and three classes


def png_header(width, height):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )


def test_every_unreadable_file_is_named_in_one_pass(tiny, tmp_path):
    write_domains(tmp_path / "data")
    Path("data/art/bar/1.png").write_bytes(Path("data/art/bar/1.png").read_bytes()[:120])
    Path("data/photo/dot/empty.jpg").touch()
    Path("data/toon/ring/big.png").write_bytes(png_header(9000, 9000))
    Path("data/toon/ring/huge.png").write_bytes(png_header(90_000, 90_000))
    status, _, errors = command("run", *flags(tiny | {"data": "data"}))
    assert (status, Path(tiny["out"]).exists()) == (2, False)
    for line in (
        "4 of the 99",
        "art/bar/1.png: image file is truncated",
        "empty.jpg: not a PNG",
        "big.png: 9000 x 9000 is over the limit",
        "huge.png: over the limit",
    ):
        assert line in errors


def write_bomb(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("images.npy", "w") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "|u1", "fortran_order": False, "shape": (10**9, 8, 8)}
        )


IMAGES, LABELS = np.zeros((20, 8, 8), np.uint8), np.arange(20) % 2


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda p: np.savez(p, train_images=IMAGES, train_labels=np.ones((20, 14))), "multi-label"),
        (
            lambda p: np.savez(
                p, train_images=np.zeros((20, 8, 8, 8), np.uint8), train_labels=LABELS
            ),
            "3D",
        ),
        (lambda p: np.savez(p, images=IMAGES, labels=LABELS.astype(object)), "pickled"),
        (lambda p: np.savez(p, images=IMAGES / 2, labels=LABELS), "float64"),
        (lambda p: np.savez(p, images=IMAGES, labels=LABELS[:5]), "20 images and 5 labels"),
        (lambda p: np.savez(p, images=IMAGES, labels=LABELS - 1), "whole numbers from 0"),
        (lambda p: np.savez(p, x=IMAGES), "It has: x"),
        (lambda p: Path(p).write_bytes(pickle.dumps(IMAGES)), "not a readable .npz"),
        (
            lambda p: np.savez(p, images=IMAGES, test_images=IMAGES, test_labels=LABELS),
            "images would be left out",
        ),
        (write_bomb, "over the limit of 32 GiB"),
    ],
)
def test_a_bad_npz_file_is_named_with_its_cause(write, cause):
    write("bad.npz")
    status, _, errors = command("run", "--data", "bad.npz")
    assert status == 2
    assert "bad.npz" in errors
    assert cause in errors


def test_an_npz_file_is_read_as_it_is_in_either_memory_order():
    source = np.load(write_npz("c.npz"))
    np.savez_compressed(
        "f.npz", images=np.asfortranarray(source["images"]), labels=source["labels"]
    )
    for name in ("c.npz", "f.npz"):
        assert np.array_equal(
            split_of(data=name).clients["c00"]["train"].cache.pixels, source["images"]
        )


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


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("chestmnist", "--task multi-label"),
        ("breastmnist_100", "28, 64, 128, 224"),
        ("organmnist3d", "3D"),
        ("brestmnist", "'breastmnist'"),
    ],
)
def test_other_medmnist_sets_are_refused_before_any_download(name, cause):
    with pytest.raises(fl_sim.InputError, match=cause):
        split_of(data=name)


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_loads_through_torchvision(name, monkeypatch):
    import torchvision.datasets.cifar

    loader = getattr(torchvision.datasets, name.upper())
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    (folder := Path(loader.base_folder)).mkdir()
    planes = np.repeat(np.array([[10, 20, 30]] * 20, np.uint8), 1024, axis=1)
    for file, _ in loader.train_list + loader.test_list:
        (folder / file).write_bytes(pickle.dumps({"data": planes, "labels": [0, 1] * 10}))
    (folder / loader.meta["filename"]).write_bytes(
        pickle.dumps({loader.meta["key"]: ["ant", "bee"]})
    )
    split = split_of(data=name, data_root=".", clients=2)
    pixels = split.clients["c00"]["train"].cache.pixels
    assert (split.classes, len(pixels)) == (("ant", "bee"), 120 if name == "cifar10" else 40)
    assert pixels[0, 5, 5].tolist() == [10, 20, 30]


def test_a_manifest_over_the_row_limit_is_refused():
    Path("long.csv").write_text("path,label\n" + "a,b\n" * (limits.TABLE_ROWS + 100))
    assert "long.csv has more rows than the limit" in command("data", "--data", "long.csv")[2]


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


def test_a_disk_too_small_for_the_cache_is_refused_before_it_fills(monkeypatch):
    write_classes(Path("data"), each=200)
    usage = shutil.disk_usage(".")._replace(free=600 * 8 * 8 * 3 - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    status, _, errors = command("data", "--data", "data", "--cache-dir", "cache")
    assert status == 2 and "`cache-dir`" in errors
    assert not list(Path("cache").rglob("pixels.u8"))
    usage = usage._replace(free=usage.free + 1)
    assert command("data", "--data", "data", "--cache-dir", "cache", "--json")[0] == 0


@pytest.fixture
def this_folder(monkeypatch):
    """Its address, on loopback."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_larger_medmnist_size_is_downloaded_again_after_an_interruption(this_folder, monkeypatch):
    from medmnist import INFO

    images = np.random.default_rng(0).integers(256, size=(20, 64, 64), dtype=np.uint8)
    arrays = {"images": images, "labels": LABELS[:, None]}
    splits = ("train", "val", "test")
    np.savez("whole.npz", **{f"{s}_{key}": one for s in splits for key, one in arrays.items()})
    whole, served = Path("whole.npz").read_bytes(), Path("served")
    published = {"url_64": f"{this_folder}/served", "MD5_64": hashlib.md5(whole).hexdigest()}
    monkeypatch.setitem(INFO, "breastmnist", INFO["breastmnist"] | published)
    settings = {"data": "breastmnist_64", "data_root": ".", "clients": 2}
    for file in (served, Path("breastmnist_64.npz")):
        file.write_bytes(whole[:5000])
    with pytest.raises(fl_sim.InputError, match="cannot be downloaded"):
        split_of(**settings)
    served.write_bytes(whole)
    split = split_of(**settings)
    assert split.classes == ("malignant", "normal, benign")
    assert np.array_equal(split.clients["c00"]["train"].cache.pixels[:20, ..., 0], images)


def test_a_folder_with_the_name_of_a_larger_size_is_still_that_folder():
    assert split_of(data=str(write_classes(Path("pathmnist_64"))), clients=2).classes == CLASSES


def test_every_run_says_what_it_takes_for_its_classes(tiny, domains):
    errors = command("run", *flags(tiny | {"data": domains, "partition": "domain"}))[2]
    counts = "72 training, 0 validation and 24 test images"
    assert f"{counts}, in 3 classes: bar (32), dot (32), ring (32)" in errors
