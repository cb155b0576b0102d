import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from references import painted, with_arguments
from safetensors.torch import load_file
from samples import (
    CLASSES,
    PREFIX_ARGS,
    command,
    flags,
    metrics,
    outcome,
    prepare,
    shared,
    write_classes,
    write_domains,
)
from torch.nn.functional import cross_entropy

import fl_sim
from fl_sim.methods.registry import create_runner

MODES = pytest.mark.parametrize(
    "mode",
    [
        form | mode
        for form in ({}, {"method_args": PREFIX_ARGS})
        for mode in ({}, {"server_data": 0.25})
    ],
    ids=["federated", "server", "prefix-federated", "prefix-server"],
)


def test_an_expert_is_sgd_with_momentum_on_its_own_domain_against_the_common_head(tiny_a2xp):
    settings = tiny_a2xp | {"batch_size": 100}
    prepared = prepare(settings)
    fl_sim.run(**settings)
    final, train = shared(settings["out"]), prepared.data["photo"]["train"]
    network = create_runner(prepared.plan.job, torch.device("cpu"), speedups=False).model.network
    network.head.load_state_dict(
        {kind: final[f"network.head.{kind}"] for kind in ("weight", "bias")}
    )
    images = torch.from_numpy(train.cache.pixels[train.indices]).permute(0, 3, 1, 2) / 127.5 - 1
    prompt, velocity = torch.zeros(84, requires_grad=True), 0
    for _ in range(3):
        loss = cross_entropy(
            network(images + painted(prompt)), torch.from_numpy(train.labels(CLASSES))
        )
        velocity = 0.9 * velocity + torch.autograd.grad(loss, prompt)[0]
        prompt = prompt - 1.0 * velocity
    assert prompt.abs().max() > 1e-3
    torch.testing.assert_close(final["experts.1"], prompt.detach(), atol=1e-5, rtol=1e-3)


@MODES
@pytest.mark.long
def test_changing_the_targets_images_changes_no_trained_weight(tiny_a2xp, mode, tmp_path):
    other = shutil.copytree(tiny_a2xp["data"], tmp_path / "other")
    shutil.rmtree(other / "toon")
    write_classes(other / "toon", each=5, seed=99)
    fl_sim.run(**tiny_a2xp | mode)
    fl_sim.run(**tiny_a2xp | mode | {"data": other, "out": tmp_path / "again"})
    one, two = outcome(tiny_a2xp["out"]), outcome(tmp_path / "again")
    assert (one["tensors"], one["metrics"]) == (two["tensors"], two["metrics"])
    assert one["summary"]["target_accuracy"] is not None


@MODES
@pytest.mark.long
def test_no_image_and_no_feature_of_one_is_in_any_message(tiny_a2xp, mode, traffic, tmp_path):
    """What travels is parameters alone, and its size does not depend on the number of images."""

    def shape_of(value):
        if isinstance(value, dict):
            return {key: shape_of(item) for key, item in value.items() if key != "anova"}
        return (
            [shape_of(item) for item in value]
            if isinstance(value, list)
            else getattr(value, "shape", None)
        )

    seen = []
    for each in (20, 30):
        settings = (
            tiny_a2xp
            | mode
            | {"data": write_domains(tmp_path / f"{each}", each=each), "out": f"run{each}"}
        )
        fl_sim.run(**settings)
        seen.append([shape_of([one.down, one.up, json.loads(one.reply_text)]) for one in traffic])
        names = {
            name.split(".")[0]
            for one in traffic
            for sent in (one.down, *one.up.values())
            for name in sent
        }
        assert names <= {
            "network",
            "experts",
            "image_projection",
            "expert_projection",
            "head_change",
            *(("closed_form", "keys") if "method_args" in mode else ()),
        }
        traffic.clear()
    assert seen[0] == seen[1]


def test_in_server_mode_no_client_receives_anothers_expert(tiny_a2xp, traffic):
    fl_sim.run(**tiny_a2xp, server_data=0.25)
    head, slots = {"network.head.weight", "network.head.bias"}, {"art": 0, "photo": 1, "sketch": 2}
    for one in traffic:
        for client in one.task["versions"]:
            assert set(one.down) <= head | {f"experts.{slots[client]}"}
        for client, sent in one.up.items():
            assert set(sent) == (head if one.phase == "head" else {f"experts.{slots[client]}"})
    assert {one.phase for one in traffic if one.kind == "train"} == {"head", "experts"}
    assert shared(tiny_a2xp["out"])["head_change.weight"].any()


def test_a_federated_mixer_says_that_clients_receive_each_others_prompts(tiny_a2xp, traffic):
    status, _, errors = command("run", *flags(tiny_a2xp))
    assert status == 0
    assert "receives the other clients' prompts" in errors.partition("round")[0]
    assert {"experts.0", "experts.1", "experts.2"} <= set(
        next(one for one in traffic if one.phase == "mixer").down
    )
    assert [record["phase"] for record in metrics(tiny_a2xp["out"])] == [
        "head",
        "head",
        "experts",
        "mixer",
        "mixer",
    ]


def test_the_server_can_hold_a_folder_of_its_own(tiny_a2xp, tmp_path):
    summary = fl_sim.run(**tiny_a2xp, server_data=write_classes(tmp_path / "own", each=10, seed=7))
    assert sum(summary["clients"]["art"][f"n_{split}"] for split in ("train", "val", "test")) == 24
    assert round(summary["val_accuracy"] * 3 / 100, 6) in (0, 1, 2, 3)  # of the server's three


def test_the_mixers_rate_falls_on_a_cosine_to_a_tenth(tiny_a2xp, monkeypatch):
    rates, step = [], torch.optim.AdamW.step
    monkeypatch.setattr(
        torch.optim.AdamW,
        "step",
        lambda self: (rates.append(self.param_groups[0]["lr"]), step(self)),
    )
    fl_sim.run(**tiny_a2xp | {"rounds": 4, "batch_size": 100, "lr": 1e-4}, server_data=0.25)
    assert rates[-4:] == pytest.approx([1e-4, 7.75e-5, 3.25e-5, 1e-5])


def test_experts_can_start_from_a_meta_prompt(tiny, tiny_a2xp):
    fl_sim.run(
        **tiny | {"out": "meta"}, method="meta-prompt", method_args="head_rounds=1,expert_steps=2"
    )
    meta = load_file("meta/shared.safetensors")["experts.0"].numpy()
    initial = prepare(with_arguments(tiny_a2xp, init="meta/shared.safetensors")).initial
    assert meta.any()
    assert all(np.array_equal(initial[f"experts.{slot}"], meta) for slot in range(3))
    with pytest.raises(fl_sim.InputError, match="has 84 numbers"):
        prepare(with_arguments(tiny_a2xp, init="meta/shared.safetensors", width=2))


def test_each_image_is_embedded_once_however_many_epochs_there_are(
    tiny_a2xp, tmp_path, monkeypatch
):
    embedded, forward = [], timm.models.ResNet.forward
    monkeypatch.setattr(
        timm.models.ResNet,
        "forward",
        lambda self, x: (
            embedded.extend(i for i in x if i[:, 4, 4].any() and not x.is_meta),
            forward(self, x),
        )[1],
    )
    fl_sim.run(**tiny_a2xp | {"local_epochs": 3, "cache_dir": tmp_path / "cache"})
    assert len(embedded) == 96


@pytest.mark.report
@pytest.mark.plots
@pytest.mark.long
def test_the_report_shows_the_experts_and_their_weights(tiny_a2xp):
    fl_sim.run(**tiny_a2xp)
    page = Path(tiny_a2xp["out"], "report.html").read_text()
    for words in (
        "The experts",
        "on its own domain",
        "Attention weights",
        "ANOVA",
        "GFLOPs",
        "Peak memory",
        "experts.2",
    ):
        assert words in page


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": "tune"}, "'tune' is not a domain"),
        ({"data": "two"}, "'art' is the only one"),
        ({"method_args": "width=5"}, "wider than half"),
        ({"weights": "nobody/nothing"}, "cannot fetch the weights nobody/nothing"),
        (
            {"method": "fedavg", "method_args": "", "clients": 2, "server_data": 0.1},
            "trains nothing on the server",
        ),
    ],
)
def test_mistakes_name_their_cause(tiny_a2xp, tmp_path, change, message):
    write_domains(tmp_path / "two", ["art", "toon"])
    status, _, errors = command("run", *flags(tiny_a2xp | change))
    assert (status, errors.count("error:")) == (2, 1)
    assert message in errors


def test_a_mixer_with_a_schedule_cannot_be_extended(tiny_a2xp):
    fl_sim.run(**tiny_a2xp)
    with pytest.raises(fl_sim.InputError, match="schedule"):
        fl_sim.run(**tiny_a2xp | {"rounds": 3})
