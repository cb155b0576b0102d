"""A program written against release 0.2.0's manual. Add to it, but never change what it asks."""

import inspect
import json
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from samples import ROOT, command, flags, metrics, read_csv, resolved

import fl_sim
from fl_sim import cli

SITE = """data data-root cache-dir columns image-root exclude skip-unreadable task bit-depth window
threads device"""
SETTINGS = f"""{SITE} method method-args aggregator aggregator-args classes dicom-decoding subset
partition clients alpha shards min-samples test-fraction val-fraction keep-splits blind-split model
model-args weights image-size mean std interpolation head-init rounds fraction local-epochs
batch-size lr optimizer momentum weight-decay augment class-weights schedule select-by patience
epsilon delta clip secure-aggregation seed eval-every quorum round-timeout engine workers precision
compile tensorboard restarts ray-address federation site-timeout out"""
RUN = f"{SETTINGS} scope target server-data"
FLAGS = {
    "run": RUN,
    "data": f"{RUN} json",
    "sweep": f"{RUN} check",
    "compare": SETTINGS,
    "report": "run",
    "export": "out client run sensitivity positive onnx",
    "predict": "expert-weights probabilities device skip-unreadable",
    "onboard": f"{SITE} min-samples test-fraction rounds local-epochs batch-size lr out",
    "provision": "out host port sites revoke",
    "serve": "listen",
    "site": f"{SITE} state policy once",
    "status": "",
    "stop": "",
    "approve": "decline",
    "pin": "replace",
    "clean": "yes cache-dir",
}
NEW_KEYS = {
    "aggregator": "fedadam",
    "aggregator_args": "lr=0.01,beta1=0.9,beta2=0.99,tau=0.001",
    "scope": "federated",
    "columns": "path=path,label=label,group=group",
    "image_root": "scans",
    "exclude": "a23-*",
    "skip_unreadable": True,
    "task": "single-label",
    "window": "40,400",
    "dicom_decoding": "standard",
    "blind_split": True,
    "mean": "0.4",
    "std": "0.2,0.3,0.4",
    "interpolation": "bicubic",
    "head_init": "closed-form",
    "class_weights": "balanced",
    "schedule": "cosine",
    "select_by": "balanced-accuracy",
    "patience": 2,
    "val_fraction": 0.25,
    "epsilon": "off",
    "delta": 1e-6,
    "clip": 2,
    "secure_aggregation": True,
    "tensorboard": True,
}
ADAPTERS = "rank=2,alpha=4,depth=1"
EXPERTS = "expert-steps=1,expert-lr=0.1,prompts=trained,mixing=chosen,temperature=2"
ARGUMENTS = [
    ("method", "closed-form", "rule=ridge,shrinkage=0.5,temperature=2,prior=own,smoothing=1"),
    ("method", "lora", ADAPTERS),
    ("method", "ffa-lora", ADAPTERS),
    ("method", "fedsa-lora", ADAPTERS),
    ("method", "fedprox", "mu=0.1"),
    ("method", "scaffold", ""),
    ("method", "fedperfix", "init=zero,adapter-lr=0.1"),
    ("method", "a2xp", f"form=prefix,{EXPERTS},hidden=2,scale=1,depth=1"),
    ("method", "a2xp", f"form=frame,{EXPERTS},width=1"),
    ("aggregator", "fedavgm", "lr=1,momentum=0.5"),
    ("aggregator", "fedyogi", "lr=0.1,beta1=0.5,beta2=0.5,tau=0.1"),
    ("aggregator", "median", ""),
    ("aggregator", "trimmed-mean", "trim=0.3"),
]
PRESETS = "a2xp-prefix closed-form fedprox fedsa-lora ffa-lora lora pretrained private scaffold"
POLICY = {
    "methods": ["fedavg"],
    "weights": ["facebook/dinov2-small"],
    "approve": True,
    "min-count": 2,
    "epsilon": 8,
    "secure-aggregation": True,
}
STORED = ROOT / "tests/fixtures/format-2"
SMALL = {
    "model": "vit_mini",
    "model_args": "embed_dim=4,depth=1,num_heads=1",
    "data": "scans/all.csv",
    "partition": "manifest",
    "engine": "inline",
    "device": "cpu",
    "rounds": 1,
    "out": "run",
}


@pytest.fixture(autouse=True)
def scans(in_scratch_folder):
    zipfile.ZipFile(STORED / "scans.zip").extractall()


@dataclass(frozen=True)
class Halving(fl_sim.Aggregator):
    """It uses each member of a rule, and of its uploads."""

    share: float = 0.5

    parameters_only = True

    def init(self, shared):
        return {"rounds": np.zeros(1)}

    def update(self, state, shared, uploads):
        assert (len(uploads), uploads.population) == (3, 3)
        assert [upload.client for upload in uploads] == ["a", "b", "c"]
        assert all(one.weight > 0 and one.tensors.keys() == shared.keys() for one in uploads)
        assert {name: len(stack) for name, stack in uploads.stacks()} == dict.fromkeys(shared, 3)
        mean = uploads.mean()
        moved = {name: old + self.share * (mean[name] - old) for name, old in shared.items()}
        return {"rounds": state["rounds"] + 1}, moved


@dataclass(frozen=True)
class Phased(fl_sim.Method):
    """It uses the hooks, and the members of the trainer, that this release added."""

    allowed_speedups = ("features", "layers", "replay")
    multi_label = True

    def build(self, model):
        model.register_buffer("drift", torch.zeros(1))
        return model

    def statistic_names(self, model):
        return {"drift"}

    def statistics_rule(self):
        return fl_sim.Aggregator()

    def plan_phases(self, model, run):
        assert (list(run.clients), list(run.classes)) == (["a", "b", "c"], ["ill", "well"])
        head = fl_sim.layer_names(model, "head")
        probe = fl_sim.Phase(
            "probe", 1, train=self.probe, sends=lambda _: head, receives=lambda _: head
        )
        return [probe, fl_sim.Phase(name="tune", rounds=run.rounds, everyone=True)]

    def probe(self, model, trainer):
        assert trainer.fit(model, steps=2) == 2

    def train(self, model, trainer):
        optimizer = trainer.optimizer(model.parameters())
        for images, labels in trainer.batches(steps=1):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            trainer.record_loss(loss=loss, images=len(labels))
            trainer.step(optimizer=optimizer, loss=loss)


@pytest.mark.parametrize("name", FLAGS)
def test_every_command_has_its_flags(name):
    parameters = typer.main.get_command(cli.app).commands[name].params
    offered = {flag for parameter in parameters for flag in parameter.opts}
    assert {f"--{flag}" for flag in FLAGS[name].split()} <= offered


def test_the_package_has_its_names():
    names = "Aggregator InputError Method Phase RunError Site Trainer compare layer_names load run"
    assert {*names.split(), "strategies"} <= set(fl_sim.__all__)
    assert all(hasattr(fl_sim, name) for name in fl_sim.__all__)
    strategies = {"A2XP", "APFL", "FedAvg", "FedBABU", "FedBN", "FedPerfix", "FedRep", "Federated"}
    assert strategies <= set(fl_sim.strategies.__all__)
    inspect.signature(fl_sim.compare).bind(on_round=print, data="digits")
    inspect.signature(fl_sim.Site.model).bind(None, run="id")
    strategy = fl_sim.strategies.Federated(**SMALL, method="lora", equal_weights=True, grid=None)
    assert strategy.clients_per_round == 3


@pytest.mark.report
@pytest.mark.long
def test_the_new_keys_train_and_the_outputs_have_their_fields():
    status, _, errors = command("run", *flags(SMALL | NEW_KEYS | {"method": "fedavg"}))
    assert status == 0, errors
    summary = json.loads(Path("run/summary.json").read_text())
    assert set(summary) >= {
        *("reported_round", "stopped_early", "warnings", "clients_scored", "overall", "privacy"),
        "val_score",
    }
    overall = {"accuracy", "balanced_accuracy", "auc", "confusion", "per_class"}
    assert set(summary["overall"]) >= overall
    assert "val_score" in metrics("run")[-1]
    evaluation = json.loads(Path("run/evaluation.json").read_text())
    assert set(evaluation) >= {"overall", "clients", "target"}
    value, low, high = evaluation["overall"]["accuracy"]
    assert low <= value <= high
    rates = {"images", "sensitivity", "specificity", "ppv", "npv", "auc"}
    assert set(evaluation["overall"]["per_class"]["ill"]) >= rates
    columns = ["client", "path", "group", "label", "predicted", "confidence"]
    assert list(read_csv("run/predictions.csv")[0])[:6] == columns

    words = ["--sensitivity", 90, "--positive", "ill", "--out", "model"]
    assert command("export", "run", *words)[0] == 0
    model = fl_sim.load("model")
    assert (model.positive, model.round) == ("ill", summary["reported_round"])
    assert 0 < model.threshold < 1 and model.run and isinstance(model.warnings, list)
    model.save("copy", onnx=False)
    output = command("predict", "copy", "scans/a0-0.png", "--probabilities", "--skip-unreadable")[1]
    assert output.startswith("path,label,confidence,probability of ill,probability of well")


def test_a_private_runs_summary_has_its_fields():
    privacy = fl_sim.run(**SMALL, method="closed-form", epsilon=3)["privacy"]
    assert (privacy["unit"], privacy["delta"]) == ("patient", 1e-5)
    assert privacy["epsilon"] == pytest.approx(3, abs=1e-3)
    assert set(privacy["clients"]["a"]["mechanisms"][0]) >= {"noise", "rate", "steps"}


@pytest.mark.parametrize(("key", "name", "arguments"), ARGUMENTS)
def test_every_new_method_and_rule_takes_its_arguments(key, name, arguments):
    given = SMALL | {key: name, f"{key}_args": arguments, "optimizer": "sgd"}
    assert getattr(resolved(given), key) == name


@pytest.mark.parametrize("preset", PRESETS.split())
def test_every_new_preset_is_known(preset):
    assert resolved(SMALL | {"preset": preset, "weights": ""}).data.endswith("all.csv")


def test_a_method_with_phases_and_a_rule_of_your_own_train():
    records = []
    fl_sim.run(
        **SMALL,
        method=Phased,
        aggregator=Halving,
        aggregator_args={"share": 0.25},
        on_round=records.append,
    )
    assert [(one["phase"], one["left_out"]) for one in records] == [("probe", {}), ("tune", {})]


def test_datasets_and_a_network_of_your_own_train():
    def build(classes):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, classes))

    images = [(np.full((4, 4, 3), level, np.uint8), level % 2) for level in range(12)]
    data = {name: {"train": images[:8], "test": images[8:]} for name in ("oslo", "bergen")}
    summary = fl_sim.run(data=data, model=build, method="fedavg", rounds=1, out="run")
    assert summary["clients"]["oslo"]["n_test"] == 4


def test_a_sites_commands_and_its_policy_work_as_they_did():
    command("provision", "--host", "127.0.0.1", "--port", 9000, "--sites", "a,b,c", "--out", "kits")
    printed = [command("pin", f"kits/{name}")[1] for name in "abc"]
    pattern = r"this site's fingerprint: ([abc]=(?:[0-9a-f]{4}-){7}[0-9a-f]{4})\n"
    everyone = [re.match(pattern, text)[1] for text in printed]
    status, output, _ = command("pin", "kits/a", *everyone, "--replace")
    assert (status, output.splitlines()[1]) == (0, "pinned sites: b, c")
    assert command("stop", "kits/server")[:2] == (0, "no run is in progress\n")
    assert command("status", "kits/server")[0] == 0
    assert command("clean", "--cache-dir", "unused", "--yes")[:2] == (0, "nothing to remove\n")
    site = fl_sim.Site("kits/a", "scans/a.csv", policy=POLICY, approve=lambda _: True)
    assert site.name == "a"
