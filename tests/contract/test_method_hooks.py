"""Each further hook that docs/python.md lists does, for a user's own class, what it says."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from samples import command, metrics, prepare, shared, write_tiny_weights
from torch import nn

import fl_sim


@dataclass(frozen=True)
class Opinionated(fl_sim.Method):
    unused: int = 0

    default_settings: ClassVar = {"optimizer": "sgd", "lr": 0.5}

    def check_settings(self, settings):
        if settings.batch_size > 8:
            raise fl_sim.InputError("it takes small batches only.")

    def argument_warnings(self, given):
        return [f"{name} does nothing." for name in given]

    def model_warning(self, model):
        return "its model is not to be trusted."


def test_a_method_gives_defaults_checks_settings_and_warns(tiny, caplog):
    with pytest.raises(fl_sim.InputError, match="small batches only"):
        fl_sim.run(**tiny | {"batch_size": 9}, method=Opinionated)
    assert not Path("run/metrics.jsonl").exists()

    summary = fl_sim.run(**tiny | {"rounds": 1}, method=Opinionated, method_args="unused=1")
    settings = json.loads(Path("run/run.json").read_text())["job"]["settings"]
    assert (settings["optimizer"], settings["lr"]) == ("sgd", tiny["lr"])
    assert "unused does nothing." in caplog.text
    assert any("not to be trusted" in warning for warning in summary["warnings"])


@dataclass(frozen=True)
class Offset(fl_sim.Method):
    """It trains an offset to the head's bias, and folds that into the bias for export."""

    def build_for_run(self, network, run, pretrained):
        network.head.offset = nn.Parameter(torch.zeros(len(run.classes)))
        network.register_buffer("from_server", torch.zeros(len(run.clients)))
        network.head.register_forward_hook(lambda head, _, out: out + getattr(head, "offset", 0))
        return network

    def initialize_shared(self, model):
        model.from_server.fill_(7)

    def merged_tensors(self, model):
        return {"head.bias": (model.head.bias + model.head.offset).detach().numpy()}

    def prepare_export(self, model):
        del model.head.offset


def test_a_method_builds_for_its_run_starts_on_the_server_and_is_folded_for_export(tiny):
    fl_sim.run(**tiny, method=Offset)
    trained = shared("run")
    assert trained["from_server"].tolist() == pytest.approx([7] * 3)
    assert trained["head.offset"].abs().min() > 0

    status, _, errors = command("export", "run", "--out", "model")
    assert status == 0, errors
    exported = load_file("model/model.safetensors")
    assert not any("offset" in name for name in exported)
    (bias,) = (tensor for name, tensor in exported.items() if name.endswith("head.bias"))
    torch.testing.assert_close(bias, trained["head.bias"] + trained["head.offset"])


@dataclass(frozen=True)
class WithTeacher(fl_sim.Method):
    def pretrained_weights(self, run):
        return [(str(Path("teacher.safetensors").absolute()), "vit_mini")]


def test_a_run_does_not_resume_after_a_methods_own_pretrained_weights_have_changed(tiny):
    teacher = write_tiny_weights("teacher.safetensors")
    fl_sim.run(**tiny | {"rounds": 1}, method=WithTeacher)
    save_file({name: tensor + 1 for name, tensor in load_file(teacher).items()}, teacher)
    with pytest.raises(fl_sim.InputError, match="weights"):
        fl_sim.run(**tiny, method=WithTeacher)


@dataclass(frozen=True)
class Watching(fl_sim.Method):
    def plan_phases(self, model, run):
        return [fl_sim.Phase("first", 1), fl_sim.Phase("second", 2)]

    def train(self, model, trainer):
        trainer.fit(model, steps=3)
        seen = {
            "rounds": [trainer.round, trainer.round_in_phase],
            "targets": trainer.targets.tolist(),
            "lr_sum": trainer.lr_sum,
            "loss": trainer.mean_loss,
        }
        with open(f"{trainer.client}.jsonl", "a") as file:
            print(json.dumps(seen), file=file)


def test_the_trainer_tells_its_round_its_targets_its_rates_and_its_loss(tiny):
    settings = tiny | {"clients": 1, "partition": "iid"}
    fl_sim.run(**settings, method=Watching)
    seen = [json.loads(line) for line in Path("c00.jsonl").read_text().splitlines()]
    assert [entry["rounds"] for entry in seen] == [[1, 1], [2, 1], [3, 2]]
    indices = prepare(settings).data["c00"]["train"].indices
    assert seen[0]["targets"] == np.load(tiny["data"])["labels"][indices].tolist()
    assert seen[0]["lr_sum"] == pytest.approx(3 * tiny["lr"])
    recorded = [record["train_loss"] for record in metrics("run")]
    assert [entry["loss"] for entry in seen] == pytest.approx(recorded)


@dataclass(frozen=True)
class NeedsMany(fl_sim.Aggregator):
    def update(self, state, shared, uploads):
        return state, uploads.mean()

    def client_count_warnings(self, clients):
        return [f"{clients} clients are too few."]


def test_an_aggregator_warns_of_the_number_of_clients_in_a_round(tiny, caplog):
    fl_sim.run(**tiny | {"rounds": 1, "fraction": 0.67}, aggregator=NeedsMany)
    assert "2 clients are too few." in caplog.text
