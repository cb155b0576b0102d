"""What suits a pretrained network and few images: LoRA, scopes, class weights and schedules."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from samples import TINY_VIT, command, flags, outcome, prepare, shared
from sklearn import metrics as reference
from timm.models import VisionTransformer
from torch.func import functional_call
from torch.nn.functional import cross_entropy

import fl_sim
from fl_sim.methods.registry import create_runner

with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    VIT = VisionTransformer(img_size=8, patch_size=4, num_classes=3, **TINY_VIT)
FULL_BATCH = {"batch_size": 100, "optimizer": "sgd", "lr": 0.1}


def batch(settings, split, clients=None):
    prepared, source = prepare(settings), np.load(settings["data"])
    indices = np.concatenate(
        [prepared.data[c][split].indices for c in clients or prepared.plan.split_sizes]
    )
    images = torch.from_numpy(source["images"][indices]).permute(0, 3, 1, 2) / 127.5 - 1
    return images, torch.from_numpy(source["labels"][indices])


def first_weights(settings):
    return create_runner(prepare(settings).plan.job, torch.device("cpu")).model.state_dict()


def descend(w, loss, names, rates):
    for rate in rates:
        leaves = {name: w[name].detach().requires_grad_() for name in names}
        slopes = torch.autograd.grad(loss(w | leaves), list(leaves.values()))
        w = w | {name: w[name] - rate * slope for name, slope in zip(names, slopes, strict=True)}
    return w


def merged(w):
    plain = {name: w[name] for name in VIT.state_dict()}
    for layer in ("blocks.0.attn.qkv", "blocks.1.attn.qkv"):
        query, value = 16 / 8 * w[f"{layer}.lora_b"] @ w[f"{layer}.lora_a"]
        plain[f"{layer}.weight"] = w[f"{layer}.weight"] + torch.cat([query, 0 * query, value])
    return plain


@pytest.mark.parametrize(
    ("method", "trained", "sent"),
    [
        ("lora", ("lora_a", "lora_b", "head"), ("lora_a", "lora_b", "head")),
        ("ffa-lora", ("lora_b", "head"), ("lora_b", "head")),
        ("fedsa-lora", ("lora_a", "lora_b", "head"), ("lora_a",)),
    ],
)
def test_lora_is_descent_on_timms_vit_with_merged_weights_and_exports_as_one(
    tiny, method, trained, sent
):
    settings = tiny | FULL_BATCH | {"method": method, "clients": 1, "rounds": 3}
    fl_sim.run(**settings)
    start, (images, labels) = first_weights(settings), batch(settings, "train")
    names = [name for name in start if set(trained) & set(name.split("."))]
    end = descend(
        start,
        lambda w: cross_entropy(functional_call(VIT, merged(w), images), labels),
        names,
        [0.1] * 3,
    )
    assert set(shared("run")) == {name for name in start if set(sent) & set(name.split("."))}
    command("export", "run", "--client", "c00", "--out", "model")
    torch.testing.assert_close(
        load_file("model/model.safetensors"), merged(end), atol=1e-6, rtol=1e-4
    )
    assert (
        merged(end)["blocks.1.attn.qkv.weight"] - start["blocks.1.attn.qkv.weight"]
    ).abs().max() > 1e-4


def test_prefixes_that_start_at_zero_start_as_the_network_itself(tiny):
    jobs = [
        prepare(tiny | given).plan.job
        for given in ({"method": "fedavg"}, {"method_args": "init=zero"})
    ]
    images = torch.randn(4, 3, 8, 8)
    torch.testing.assert_close(
        *(create_runner(job, torch.device("cpu")).model(images) for job in jobs)
    )


def test_adapters_can_have_a_rate_of_their_own(tiny):
    settings = tiny | FULL_BATCH | {"rounds": 1, "clients": 1}
    fl_sim.run(**settings | {"out": "fast"})
    fl_sim.run(**settings | {"out": "slow", "lr": 0.001})
    fl_sim.run(**settings | {"lr": 0.001}, method_args="adapter-lr=0.1")
    both = outcome("run")["tensors"]
    assert both == {
        "shared": outcome("slow")["tensors"]["shared"],
        "c00": outcome("fast")["tensors"]["c00"],
    }


def test_pooled_is_descent_on_all_the_training_images_with_balanced_weights_on_a_cosine(tiny):
    settings = (
        tiny
        | FULL_BATCH
        | {"method": "fedrep", "method_args": "joint=true", "rounds": 10, "subset": 0.8}
    )
    summary = fl_sim.run(**settings, scope="pooled", class_weights="balanced", schedule="cosine")
    start, (images, labels) = first_weights(settings), batch(settings, "train")
    assert len(labels.bincount().unique()) > 1

    def loss(w):
        each = cross_entropy(functional_call(VIT, w, images), labels, reduction="none")
        return sum(each[labels == label].mean() for label in range(3)) / 3

    rates = [0.05] + [0.05 * (1 + math.cos(math.pi * (n - 0.5) / 9)) for n in range(1, 10)]
    torch.testing.assert_close(
        shared("run"), dict(descend(start, loss, list(start), rates)), atol=2e-5, rtol=1e-3
    )
    assert (summary["bytes_up"], len(summary["clients"])) == (0, 3)


@pytest.mark.parametrize("method", ["apfl", "per-fedavg", "scaffold"])
@pytest.mark.long
def test_class_weights_and_the_schedule_reach_a_methods_own_loop(tiny, method):
    settings = tiny | {"method": method, "method_args": "apart=false" * (method == "apfl")}
    changes = {
        "plain": {},
        "weights": {"class_weights": "balanced"},
        "cosine": {"schedule": "cosine"},
    }
    for out, change in changes.items():
        fl_sim.run(**settings | change | {"out": out})
    assert len({outcome(out)["tensors"]["shared"]["head.bias"] for out in changes}) == 3


def test_fedavg_alone_is_local(tiny):
    alone = fl_sim.run(**tiny, method="fedavg", scope="alone", fraction=0.4)
    local = fl_sim.run(**tiny | {"out": "local"}, method="local")
    assert (alone["clients"], outcome("run")["tensors"]) == (
        local["clients"],
        outcome("local")["tensors"],
    )


def test_overall_is_scikit_learns_on_all_the_predictions(tiny):
    summary = fl_sim.run(**tiny | {"lr": 1e-3, "rounds": 1})
    stored = [load_file(path) for path in Path("run/clients").glob("*/predictions.safetensors")]
    logits, labels = (torch.cat([one[key] for one in stored]) for key in ("logits", "labels"))
    predicted, overall = logits.argmax(1), summary["overall"]
    assert overall["confusion"] == reference.confusion_matrix(labels, predicted).tolist()
    expected = [
        reference.accuracy_score(labels, predicted),
        reference.balanced_accuracy_score(labels, predicted),
        reference.roc_auc_score(labels, logits.double().softmax(1), multi_class="ovr"),
        reference.recall_score(labels == 1, predicted == 1),
        reference.recall_score(labels != 1, predicted != 1),
    ]
    ours = [overall[key] for key in ("accuracy", "balanced_accuracy", "auc")] + [
        *overall["per_class"]["1"].values()
    ]
    assert ours == pytest.approx([100 * one for one in expected])


def test_a_useless_model_and_a_rate_that_wrecks_say_so(tiny):
    save_file(VIT.state_dict(), "w.safetensors")
    summary = fl_sim.run(**tiny | {"lr": 5, "rounds": 1}, method="fedavg", weights="w.safetensors")
    assert any("can wreck its features" in warning for warning in summary["warnings"])
    assert any("for every test image" in warning for warning in summary["warnings"])
    gentle = (
        prepare(tiny | {"lr": 2e-5, "weights": "w.safetensors"}),
        prepare(tiny | {"method": "lora", "weights": "w.safetensors"}),
    )
    assert [one.plan.warnings for one in gentle] == [(), ()]


def test_shuffled_labels_are_no_better_than_the_commonest_class(tiny):
    source, rng = np.load(tiny["data"]), np.random.default_rng(0)
    np.savez("noise.npz", images=source["images"], labels=rng.choice(3, 96, p=[0.6, 0.3, 0.1]))
    given = {
        "data": "noise.npz",
        "method": "closed-form",
        "class_weights": "balanced",
        "partition": "iid",
    }
    assert "of always guessing '0'" in fl_sim.run(**tiny | given)["warnings"][-1]


def test_balanced_decisions_that_beat_guessing_get_no_warning_for_their_accuracy(tiny):
    rng = np.random.default_rng(0)
    labels = (rng.random(1200) < 0.1).astype(int)
    levels = np.clip(rng.normal(110 + 30 * labels, 20), 0, 255).astype(np.uint8)
    np.savez("rare.npz", images=np.tile(levels[:, None, None], (1, 8, 8)), labels=labels)
    given = {"data": "rare.npz", "method": "closed-form", "class_weights": "balanced"}
    summary = fl_sim.run(**tiny | given | {"partition": "iid"})
    assert summary["overall"]["accuracy"] < 85 and summary["overall"]["balanced_accuracy"] > 65
    assert not any("guessing" in warning for warning in summary["warnings"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--scope pooled --federation kit", "no image may leave"),
        ("--patience 2 --val-fraction 0", "there are none"),
        ("--mean 123.7,116.3,103.5", "divide it by 255"),
        ("--mean 0,5", "one number or three"),
        ("--std 0", "greater than 0"),
        (
            "--method lora --model test_resnet --model-args drop_rate=0 --image-size 16",
            "to give LoRA to",
        ),
    ],
)
def test_mistakes_name_their_cause(tiny, words, cause):
    status, _, errors = command("run", *flags(tiny), *words.split())
    assert (status, cause in errors) == (2, True), errors
