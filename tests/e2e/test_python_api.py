"""Datasets, networks and callbacks, given from Python; and TensorBoard."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import DOMAINS, TINY, command, metrics, outcome, shared
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import fl_sim

NETWORKS = """
from subprocess import run

from torch import nn

class Net(nn.Module):
    def __init__(self, classes, width=8):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(192, width), nn.BatchNorm1d(width))
        self.out = nn.Linear(width, classes)

    def forward(self, images):
        return self.out(self.body(images).relu())

def build(classes, width=8):
    return Net(classes, width)
"""


@pytest.fixture
def networks(monkeypatch):
    Path("my_networks.py").write_text(NETWORKS)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr("fl_sim.models.own_network._in_this_process", {})
    yield importlib.import_module("my_networks")
    del sys.modules["my_networks"]


@pytest.fixture
def own(tiny):
    return tiny | {"model_args": {}, "method": "fedavg", "partition": "iid"}


def linear(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, classes))


def pairs(count=40, scale=1):
    images = torch.rand(count, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return TensorDataset(scale * images, torch.arange(count) % 2)


@pytest.mark.parametrize("transform", [None, ToTensor()])
def test_datasets_by_client_give_the_bits_of_their_folders_and_resume(domains, transform):
    data = {name: ImageFolder(Path(domains, name), transform) for name in DOMAINS}
    fl_sim.run(**TINY, data=domains, partition="domain", out="folders")
    fl_sim.run(**TINY | {"rounds": 1}, data=data, out="run")
    seen = []
    fl_sim.run(**TINY, data=data, out="run", on_round=seen.append)
    assert outcome("run")["tensors"] == outcome("folders")["tensors"]
    assert seen == metrics("run")[1:]


def test_one_dataset_is_dealt_out_and_its_labels_keep_their_order(domains):
    dataset = ImageFolder(Path(domains, "art"))
    dataset.classes = ["zebra", "mole", "ant"]
    given = TINY | {"clients": 2, "partition": "iid", "method": "fedavg", "out": "run"}
    assert len(fl_sim.run(**given, data=Subset(dataset, range(24)))["clients"]) == 2
    command("export", "run", "--out", "model")
    assert fl_sim.load("model").classes == dataset.classes
    assert list(fl_sim.run(**given | {"out": "b"}, data=pairs())["overall"]["per_class"]) == [
        "0",
        "1",
    ]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"data": pairs(scale=3)}, "item 0 of the Dataset: its values are not from 0 to 1"),
        ({"data": DataLoader(pairs())}, "is a DataLoader"),
        ({"data": {"a": pairs(), "b": []}}, "the Dataset of 'b' must have a length"),
        ({"data": {"train": pairs(), "oslo": pairs()}}, "No client can have one of those"),
        ({"data": {"a": {"train": pairs()}, "b": pairs()}}, "every client one Dataset"),
        ({"model": lambda n: nn.Sequential(nn.Flatten(), nn.LazyLinear(n))}, "lazy layers"),
        ({"model": lambda n: nn.Sequential(linear(n), nn.Softmax(1))}, "Drop its softmax"),
        ({"data": {}}, "at least one client"),
        ({"data": [(np.zeros((8, 8), np.uint8), 0.5)]}, "not the index of a class"),
        ({"data": pairs(), "federation": "kit"}, "Give the Dataset to fl_sim.Site"),
        ({"model": linear(3)}, "not a Sequential: each client needs its own"),
        ({"model": lambda classes: 3}, "should return an nn.Module"),
        ({"model": lambda: linear(5)}, r"outputs shaped \(1, 5\)"),
        ({"model": lambda _, one=linear(3): one}, "the same network each time"),  # noqa: B008
        ({"model": lambda classes: linear(classes), "engine": "ray"}, "use the engine inline"),
        ({"model": linear, "federation": "kit"}, "is for simulation"),
        ({"model": linear, "weights": "pretrained"}, "load its own"),
        ({"model": linear, "method": "fedperfix"}, "attention"),
        ({"model": linear, "method": "a2xp", "partition": "iid"}, "timm"),
        ({"model": "subprocess:run"}, "no function at the top of a module of your own"),
        ({"on_round": "print"}, "should be a function"),
    ],
)
def test_objects_that_cannot_serve_are_refused_before_training(own, given, cause):
    with pytest.raises(fl_sim.InputError, match=cause):
        fl_sim.run(**own | given)
    assert not Path("run").exists()


def test_a_users_own_split_is_kept(own):
    splits = {"train": Subset(pairs(), range(30)), "test": Subset(pairs(), range(30, 40))}
    for data, sizes in ((splits, (30, 10)), ({"a": splits, "b": splits}, (60, 20))):
        given = own | {
            "data": data,
            "out": str(sizes),
            "partition": "iid" if data is splits else None,
        }
        clients = fl_sim.run(**given)["clients"].values()
        assert tuple(sum(one[key] for one in clients) for key in ("n_train", "n_test")) == sizes


@pytest.mark.parametrize("method", ["fedavg", "apfl", "closed-form"])
def test_a_function_from_a_notebook_runs_inline_and_learns(own, method):
    del own["engine"]
    summary = fl_sim.run(**own | {"rounds": 4, "method": method}, model=lambda n: linear(n))
    assert summary["accuracy_mean"] > 90 and {"1.weight", "1.bias"} <= set(shared("run"))


@pytest.mark.parametrize(
    ("method", "private"),
    [("fedrep", "out."), ("fedbn", "body.2."), ("apfl", "?"), ("closed-form", "?")],
)
def test_methods_find_the_layers_of_a_users_network_and_export_it(own, networks, method, private):
    summary = fl_sim.run(
        **own | {"method": method, "model_args": {"width": 6}}, model=networks.build
    )
    assert not any(name.startswith(private) for name in shared("run"))
    client = next(iter(summary["clients"]))
    assert command("export", "run", "--client", client, "--out", "model")[0] == 0
    model = fl_sim.load("model")
    assert isinstance(model.network, networks.Net) and model.network.out.in_features == 6
    assert not [one for one in model.warnings if "changed" in one]


def test_an_edited_network_neither_resumes_nor_loads_unmarked(own, networks):
    fl_sim.run(**own, model="my_networks:build")
    assert command("export", "run", "--out", "model")[0] == 0
    Path("my_networks.py").write_text(NETWORKS.replace("relu()", "sigmoid()"))
    importlib.reload(networks)
    with pytest.raises(fl_sim.InputError, match="code or the first weights of my_networks:build"):
        fl_sim.run(**own | {"rounds": 3}, model="my_networks:build")
    assert command("export", "run", "--out", "again")[0] == 2
    assert "has changed since the export" in fl_sim.load("model").warnings[-1]


@pytest.mark.parametrize("named", ["subprocess:run", "my_networks:run"])
def test_a_model_json_cannot_have_a_librarys_function_called(own, networks, named):
    fl_sim.run(**own, model="my_networks:Net")
    command("export", "run", "--out", "model")
    file = Path("model/model.json")
    file.write_text(file.read_text().replace("my_networks:Net", named))
    with pytest.raises(fl_sim.InputError, match=r"of your own|of yours"):
        fl_sim.load("model")


def test_a_site_builds_no_network_that_the_server_names(sites, networks, monkeypatch):
    monkeypatch.setattr("fl_sim.runs.plan.defaults._check_own_network", lambda _: None)
    with pytest.raises((fl_sim.InputError, fl_sim.RunError), match="builds only timm's networks"):
        sites.train(method="fedavg", model="my_networks:build", model_args={}, image_size=8)


@pytest.mark.engine
@pytest.mark.long
def test_ray_takes_a_dataset_a_function_and_a_callback(own, networks, domains):
    given = own | {"data": ImageFolder(Path(domains, "art")), "clients": 2, "model": networks.build}
    seen = []
    fl_sim.run(**given | {"out": "inline"})
    fl_sim.run(**given | {"engine": "ray"}, on_round=seen.append, tensorboard=True)
    assert outcome("run") == outcome("inline") and seen == metrics("run")
    assert list(scalars("train/loss")) == [1, 2]


def scalars(tag):
    events = EventAccumulator("run/tensorboard", purge_orphaned_data=False).Reload().Scalars(tag)
    assert len({event.step for event in events}) == len(events)
    return {event.step: event.value for event in events}


def test_tensorboard_finds_each_round_once_after_a_resume(tiny):
    def stop(record):
        if record["round"] == 3:
            assert list(scalars("train/loss")) == [1, 2, 3]  # while the run goes on
            raise KeyboardInterrupt

    fl_sim.run(**tiny | {"rounds": 1})
    with pytest.raises(KeyboardInterrupt):
        fl_sim.run(**tiny | {"rounds": 5}, tensorboard=True, on_round=stop)
    fl_sim.run(**tiny | {"rounds": 5}, tensorboard=True)
    for tag, key in (("train/loss", "train_loss"), ("test/accuracy_mean", "accuracy_mean")):
        assert scalars(tag) == {r["round"]: pytest.approx(r[key]) for r in metrics("run")}
    assert len(metrics("run")) == 5
