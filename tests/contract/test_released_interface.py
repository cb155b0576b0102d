"""A program written against release 0.1.0's manual. Add to it, but never change what it asks."""

import csv
import inspect
import io
import json
import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Strategy
from PIL import Image
from safetensors.numpy import load_file
from samples import FL_SIM, ROOT, command, flags, metrics, write_classes

import fl_sim

KEYS = {
    "method": "fedperfix",
    "method_args": "hidden=2",
    "data": "digits",
    "data_root": "downloads",
    "cache_dir": "cache",
    "classes": "0,1,2,3,4,5,6,7,8,9",
    "bit_depth": 12,
    "subset": 0.1,
    "partition": "shards",
    "clients": 2,
    "alpha": 1.0,
    "shards": 3,
    "min_samples": 5,
    "test_fraction": 0.2,
    "val_fraction": 0.1,
    "keep_splits": False,
    "target": "",
    "server_data": "",
    "model": "vit_mini",
    "model_args": "embed_dim=8,depth=1,num_heads=1",
    "weights": "",
    "image_size": 8,
    "rounds": 2,
    "fraction": 1.0,
    "local_epochs": 1,
    "batch_size": 16,
    "lr": 0.01,
    "optimizer": "sgd",
    "momentum": 0.5,
    "weight_decay": 0.001,
    "augment": "crop",
    "seed": 3,
    "eval_every": 1,
    "quorum": 1.0,
    "round_timeout": 60,
    "engine": "inline",
    "workers": 1,
    "threads": 1,
    "device": "cpu",
    "precision": "fp32",
    "compile": False,
    "restarts": 0,
    "ray_address": "",
    "federation": "",
    "site_timeout": 5,
    "out": "run",
}
PREFIXES = "scale=1.0,depth=1,prefix=concat"
FINETUNING = "finetune=all,finetune-epochs=1,finetune-steps=1"
PROMPTS = (
    "head-rounds=1,head-lr=0.1,width=1,init=normal,expert-steps=1,expert-lr=1,expert-momentum=0"
)
METHOD_ARGS = {
    "fedperfix": f"hidden=2,{PREFIXES}",
    "fedperfix-prefix-only": f"hidden=2,{PREFIXES}",
    "fedperfix-free-prefix": f"init=random,{PREFIXES}",
    "fedavg": "",
    "fedavg-ft": FINETUNING,
    "local": "",
    "fedbn": "",
    "fedrep": "head-epochs=2,joint=true",
    "fedbabu": FINETUNING,
    "apfl": "alpha=0.5,adaptive=false,apart=false",
    "ditto": "pull=1",
    "per-fedavg": "beta=0.1,finetune-steps=2",
    "vanilla-attention": "",
    "partial": "layers=patch+position+norm+attention+mlp+final-norm+head",
    "linear-probe": "",
    "meta-prompt": PROMPTS,
    "a2xp": f"{PROMPTS},gain=0.1,prompts=random,mixing=constant,experts=2,normalize=false,"
    "activation=softmax,temperature=2,embedder=test_resnet,embedder-weights=",
}
PRESETS = "cifar100 domainnet office-home office-home-domains organamnist pacs vlcs vit-small"
SCORES = ["accuracy", "balanced_accuracy", "macro_f1", "auc"]
TABLE = """method status chosen seeds accuracy_mean std_across_seeds std_across_clients worst_tenth
beat_local_percent gain_over_baseline gain_ci95_low gain_ci95_high val_accuracy target_accuracy
balanced_accuracy macro_f1 auc auc_undefined_clients bytes_up bytes_down seconds private_parameters
training_flops inference_flops"""


@dataclass(frozen=True)
class Everything(fl_sim.Method):
    """Uses each hook of a method, and each member of the trainer."""

    pull: float = 0.0

    def build(self, model):
        model.register_buffer("seen", torch.zeros(3))
        return model

    def private(self, model):
        return fl_sim.layer_names(model, "head", "final-norm") | {"seen"}

    def frozen(self, model):
        return fl_sim.layer_names(model, "patch", "position")

    def train(self, model, trainer):
        assert isinstance(trainer, fl_sim.Trainer)
        trainer.fit(
            model,
            only=fl_sim.layer_names(model, "attention", "mlp", "norm"),
            epochs=1,
            optimizer=lambda parameters: torch.optim.SGD(parameters, trainer.lr),
            penalty=lambda: self.pull * model.norm.weight.square().sum(),
        )
        optimizer = trainer.optimizer(model.head.parameters(), lr=0.1)
        for images, labels in [*trainer.batches(epochs=1), *trainer.batches(steps=1)]:
            trainer.loss(model, images, labels, weights={}).backward()
            optimizer.step()
            optimizer.zero_grad()
        model.seen.copy_(torch.tensor([trainer.client == "c02", trainer.round, trainer.lr]))

    def personalize(self, model, trainer):
        trainer.fit(model, steps=1)


def rows(text):
    return list(csv.reader(io.StringIO(text)))


@pytest.mark.report
@pytest.mark.long
def test_every_key_works_as_a_flag_in_python_and_in_a_file(caplog):
    status, output, errors = command("run", *flags(KEYS))
    header, *clients, headline, report = output.splitlines()
    assert (status, header.split()) == (0, ["client", "train", "test", "accuracy"])
    assert all(re.fullmatch(r"c0\d +\d+ +\d+ +\d+\.\d", line) for line in clients)
    assert re.fullmatch(r"mean client accuracy [\d.]+% \(spread [\d.]+, worst [\d.]+\)", headline)
    assert report == f"report: {Path.cwd()}/run/report.html"
    assert re.search(r"^round 1/2  loss \d\.\d{3}  accuracy [\d.]+%  \d+ s left$", errors, re.M)
    stored = json.loads(Path("run/summary.json").read_text())
    with caplog.at_level(logging.INFO, "fl_sim"):
        assert fl_sim.run(**KEYS | {"out": "python"})["clients"] == stored["clients"]
    assert "round 2/2" in caplog.text
    assert fl_sim.run(preset="run/config.toml", out="file")["clients"] == stored["clients"]

    assert set(stored) >= {
        *("status", "method", "rounds", "accuracy_std", "accuracy_worst", "val_accuracy"),
        *("target_accuracy", "clients", "bytes_up", "bytes_down", "seconds", "left_out"),
        *(f"{score}_mean" for score in SCORES),
    }
    counts = {"n_train", "n_val", "n_test"}
    assert set(stored["clients"]["c00"]) >= {*SCORES, "loss", "val_accuracy", *counts}
    assert set(metrics("run")[0]) >= {
        *("round", "phase", "seconds", "trained", "train_loss", "bytes_up", "bytes_down"),
        *("left_out", "accuracy_mean", "accuracy_std", "accuracy_worst", "val_accuracy"),
        "accuracies",
    }
    assert "blocks.0.attn.qkv.weight" in load_file("run/shared.safetensors")
    assert "head.weight" in load_file("run/clients/c00/state-000002.safetensors")
    predictions = load_file("run/clients/c00/predictions.safetensors")
    assert set(predictions) >= {"logits", "labels", "indices"}
    assert command("report", "run")[:2] == (0, f"{report}\n")


@pytest.mark.parametrize("method", METHOD_ARGS)
def test_every_method_takes_its_arguments_over_its_preset(tiny, method):
    small = {"model": "vit_mini", "weights": "", "image_size": 8, "partition": "iid", "rounds": 1}
    given = tiny | small | {"method_args": METHOD_ARGS[method], "precision": "fp32"}
    summary = fl_sim.run(preset=method, **given)
    assert (summary["status"], summary["method"]) == ("completed", method)


@pytest.mark.parametrize("preset", PRESETS.split())
def test_every_data_preset_is_known(domains, preset):
    given = {"data": domains, "clients": 4, "min_samples": 2, "model": "vit_mini", "image_size": 8}
    assert command("data", preset, *flags(given | {"target": ""}), "--json")[0] == 0


def test_the_data_command_prints_its_columns(tiny):
    status, output, _ = command("data", *flags(tiny), "--keep-splits")
    assert (status, Path("run/data.html").exists()) == (0, True)
    assert output.splitlines()[0] == "96 images on 3 clients, in 3 classes: 0, 1, 2"
    header = ["client", "train", "val", "test", "classes missing from train"]
    assert re.split(r" {2,}", output.splitlines()[1]) == header
    shown = json.loads(command("data", "--json", "--keep-splits=false", *flags(tiny))[1])
    assert shown["classes"] == ["0", "1", "2"]
    assert set(shown["clients"]["c00"]) >= {"n_train", "n_val", "n_test"}


def test_a_sweep_prints_and_writes_its_columns(tiny):
    Path("grid.toml").write_text(
        'baseline = "own"\n[grid]\nmethod = ["own"]\n[search]\nalpha = [1]\n'
        '[methods.own]\nmethod = "fedavg"\n'
    )
    checked = command("sweep", "grid.toml", "--check", *flags(tiny))
    assert checked[:2] == (0, "1 cells are valid; 1 are still to run\n")
    status, output, _ = command("sweep", "grid.toml", *flags(tiny))
    assert status == 0
    for header in (
        "| Method | Seeds | Mean | SD across seeds | SD across clients | Worst tenth | Beat Local "
        "| Gain over own (95% CI) |",
        "| Method | Balanced accuracy | Macro-F1 | AUC | Clients without AUC |",
        "| Method | Sent up | Sent down | Private parameters | Training MFLOPs | Inference MFLOPs "
        "| Seconds |",
        "| Method | Values | Validation accuracy, % | Chosen |",
    ):
        assert header in output
    assert re.search(r"\| \d+\.\d kB \| \d+\.\d kB \|", output)
    assert rows(Path("run/table.csv").read_text())[0][:24] == TABLE.split()
    columns = ["row", "seed", "client", *SCORES, "n_train", "n_test"]
    assert rows(Path("run/clients.csv").read_text())[0][:9] == columns
    assert {"table.md", "table.tex", "report.html", "sweep.json", "cells"} <= {
        path.name for path in Path("run").iterdir()
    }


def test_a_method_of_your_own_is_trained_exported_and_used(tiny, domains):
    fl_sim.run(**tiny | {"data": domains}, method=Everything, method_args={"pull": 0.1})
    seen = load_file("run/clients/c02/state-000002.safetensors")["seen"]
    assert seen.tolist() == pytest.approx([1, 2, 0.01])
    status, output, _ = command("export", "run", "--client", "c00", "--out", "model")
    assert (status, output) == (0, f"model: {Path.cwd()}/model\n")

    path = write_classes(Path("new")) / "dot/0.png"
    model = fl_sim.load(folder="model")
    assert isinstance(model, torch.nn.Module)
    assert not model.training
    batch = torch.stack(
        [model.preprocess(one) for one in (path, Image.open(path), np.array(Image.open(path)))]
    )
    (label,) = {model.classes[index] for index in model(batch).argmax(1)}
    model.save("copy")
    header, row = rows(command("predict", "copy", "--device", "cpu", "--", path)[1])
    assert (header, row[:2]) == (["path", "label", "confidence"], [str(path), label])

    own = ["rounds", "local_epochs", "lr", "batch_size", "test_fraction", "min_samples"]
    own += ["data_root", "cache_dir", "bit_depth", "device", "threads"]
    given = {key: KEYS[key] for key in own} | {"data": "new", "out": "onboarded"}
    status, output, _ = command("onboard", "run", *flags(given))
    assert status == 0
    assert re.match(r"accuracy on the site's 5 test images: .*% before, .*% after\nmodel: ", output)
    summary = json.loads(Path("onboarded/summary.json").read_text())
    assert set(summary) >= {"method", "accuracy_before", "accuracy_after", "n_train", "n_test"}


@pytest.mark.parametrize("name", ["FedAvg", "FedPerfix", "APFL", "FedBN", "FedRep", "FedBABU"])
def test_a_strategy_offers_what_flowers_loop_needs(tiny, name):
    strategy = getattr(fl_sim.strategies, name)(**tiny)
    assert isinstance(strategy, Strategy)
    assert isinstance(strategy.initial_arrays, ArrayRecord)
    assert strategy.num_rounds == 2
    assert issubclass(fl_sim.strategies.A2XP, Strategy)


def test_the_apps_and_the_errors_have_their_types():
    from fl_sim.client_app import app as client
    from fl_sim.server_app import app as server

    assert isinstance(client, ClientApp)
    assert isinstance(server, ServerApp)
    assert issubclass(fl_sim.InputError, ValueError)
    assert issubclass(fl_sim.RunError, RuntimeError)
    assert command("--version")[:2] == (0, f"fl-sim {fl_sim.__version__}\n")


def test_the_commands_and_the_sdk_of_real_sites_take_their_arguments():
    address = ["--host", "127.0.0.1", "--port", 9000]
    assert command("provision", *address, "--sites", "a,b", "--out", "new")[0] == 0
    assert command("provision", "--revoke", "b", "--out", "new")[:2] == (0, "revoked b\n")
    own = {key: KEYS[key] for key in ("data_root", "cache_dir", "bit_depth", "device", "threads")}
    # Each gets past its flags, and as far as the mistake that stops it from waiting for a peer.
    assert "needs a server kit" in command("serve", "new/a", "--listen", "127.0.0.1")[2]
    words = ["site", "new/a", "--state", "state", "--once", "--data", "nowhere", *flags(own)]
    assert "nowhere does not exist" in command(*words)[2]

    kit = shutil.copytree(ROOT / "tests/fixtures/format-1/kits/a", "a")
    images = [(np.full((8, 8, 3), level, np.uint8), level % 2) for level in range(4)]
    site = fl_sim.Site(
        kit=kit, data=images, classes=["bar", "dot"], state="a/state", on_progress=print, **own
    )
    assert (site.name, site.model().classes) == ("a", ["bar", "dot", "ring"])
    with pytest.raises(fl_sim.RunError, match="not been started"):
        site.wait(timeout=1)
    site.stop()
    for member in (site.run, site.start, site.__enter__):  # test_deployment.py calls them
        inspect.signature(member).bind()


@pytest.mark.parametrize("words", ["--help", "-h", "run --help", "site -h"])
def test_help_is_no_error(programs, words):
    assert "fl-sim" in programs.finish([*FL_SIM, *words.split()])


@dataclass(frozen=True)
class Wrapping(fl_sim.Method):
    def build(self, model):
        return torch.nn.Sequential(model, torch.nn.Identity())


def test_a_method_may_wrap_the_network(tiny):
    assert fl_sim.run(**tiny, method=Wrapping)["left_out"] == []
    assert command("export", "run", "--out", "model")[0] == 0
    assert fl_sim.load("model")(torch.zeros(1, 3, 8, 8)).shape == (1, 3)
