import hashlib
import http.server
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
from samples import CLASSES, split_of, write_classes

import fl_sim

IMAGES, LABELS = np.zeros((20, 8, 8), np.uint8), np.arange(20) % 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("chestmnist", "--task multi-label"),
        ("breastmnist_100", "28, 64, 128, 224"),
        ("organmnist3d_128", "28, 64"),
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
