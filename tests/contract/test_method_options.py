import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from samples import (
    A2XP_ARGS,
    PREFIX_ARGS,
    TINY_RESNET,
    assert_close_to_the_cpu_at_fp32,
    command,
    metrics,
    prepare,
    scored,
)
from scipy.special import expit
from sklearn.metrics import log_loss

import fl_sim
from fl_sim.methods.registry import METHODS, create_runner
from fl_sim.protocol.plan import RoundInfo


@pytest.mark.long
def test_every_method_starts_from_the_closed_form_head(each_method):
    """At a rate of almost nothing, each stays what the head made it."""
    settings = each_method | {"val_fraction": 0.2, "lr": 1e-12, "rounds": 1}
    summary = fl_sim.run(**settings, head_init="closed-form")
    first = next(record for record in metrics("run") if record["phase"] == "closed-form choice")
    assert first["accuracy_mean"] > 50
    if each_method["method"] not in ("a2xp", "meta-prompt"):  # which have rates of their own
        fl_sim.run(**settings | {"method": "closed-form", "method_args": "", "out": "head"})
        # FedRoD adds its private head, which keeps its small random start.
        atol = 0.1 if each_method["method"] == "fedrod" else 0.02
        np.testing.assert_allclose(scored("c01"), scored("c01", "head"), atol=atol, rtol=1e-3)
    assert command("export", "run", "--client", "c01", "--out", "model")[0] == 0
    assert not any("closed_form" in name for name in load_file("model/model.safetensors"))
    assert summary["left_out"] == []


@pytest.mark.long
def test_training_stays_on_its_device_and_never_waits_for_a_value(each_method, monkeypatch):
    """The meta device refuses to mix with the CPU's tensors, and has no values to read."""
    if each_method["method"] == "closed-form":
        pytest.skip("it trains nothing, and takes its sums in float64 on the CPU")
    if each_method["method"] == "fedala":
        pytest.skip("it reads its loss between passes, to see whether that has settled")
    # Logged values are read once, after the last step.
    monkeypatch.setattr("fl_sim.training.logged_values.LoggedValues.means", lambda _: {})
    prepared = prepare(each_method | {"augment": "crop", "image_size": 16})
    runner = create_runner(prepared.plan.job, torch.device("meta"))
    runner._feature_cache = lambda *_: None  # its key is a checksum of values
    for name in runner.phases:
        trainer = runner.train("c00", RoundInfo(round=1, phase=name), prepared.data["c00"]).trainer
        assert trainer._images_seen > 0
        assert trainer._loss_sum.is_meta


@pytest.mark.long
def test_bf16_on_the_cpu_is_close_to_fp32(each_method):
    rounded, exact = assert_close_to_the_cpu_at_fp32(each_method, 0.05, precision="bf16")
    assert rounded != exact


PREDICT = """
import json, sys, torch, fl_sim
results = {}
for folder, paths in json.load(sys.stdin).items():
    model = fl_sim.load(folder)
    with torch.no_grad():
        results[folder] = model(torch.stack([model.preprocess(path) for path in paths])).tolist()
json.dump(results, sys.stdout)
"""


@pytest.mark.long
def test_each_methods_export_gives_the_scored_predictions_in_a_fresh_process(
    tiny, domains, tmp_path
):
    cases = {method: {"method": method} for method in METHODS} | {
        "a2xp": {"method": "a2xp", "method_args": A2XP_ARGS},
        "a2xp-server": {"method": "a2xp", "method_args": A2XP_ARGS, "server_data": 0.2},
        "a2xp-prefix": {"method": "a2xp", "method_args": PREFIX_ARGS},
        "meta-prompt": {"method": "meta-prompt", "method_args": "head_rounds=1,expert_steps=2"},
        "resnet": {"method": "apfl", **TINY_RESNET},
    }
    scored, images = {}, {}
    for name, case in cases.items():
        settings = (
            tiny
            | {"data": domains, "partition": "domain", "clients": 4, "cache_dir": "cache"}
            | case
        )
        fl_sim.run(**settings)
        predictions = load_file("run/clients/photo/predictions.safetensors")
        paths = sorted(map(str, Path(domains).rglob("*.png")))
        scored[name], images[name] = (
            predictions["logits"].clone(),
            [paths[i] for i in predictions["indices"]],
        )
        shutil.rmtree("cache")
        assert command("export", "run", "--client", "photo", "--out", name)[0] == 0
        shutil.rmtree("run")
    fresh = subprocess.run(
        [sys.executable, "-c", PREDICT], input=json.dumps(images), capture_output=True, text=True
    )
    assert fresh.returncode == 0, fresh.stderr
    for name, logits in json.loads(fresh.stdout).items():
        assert np.array_equal(np.argmax(logits, axis=1), scored[name].argmax(axis=1)), name
        np.testing.assert_allclose(logits, scored[name], atol=1e-5, rtol=2e-6, err_msg=name)
        assert str(tmp_path) not in Path(name, "model.json").read_text()


ARGUMENTS = {"a2xp": A2XP_ARGS, "meta-prompt": "head_rounds=1,expert_steps=2"}


@pytest.mark.parametrize(
    ("method", "arguments"),
    [*((name, ARGUMENTS.get(name, "")) for name in METHODS), ("a2xp", PREFIX_ARGS)],
)
@pytest.mark.long
def test_every_method_takes_it(multi, method, arguments):
    given = {"method": method, "method_args": arguments, "class_weights": "balanced"}
    if method in ("fedrod", "fedproto"):
        with pytest.raises(fl_sim.InputError, match="one class for each image"):
            fl_sim.run(**multi, **given)
        return
    summary = fl_sim.run(**multi | {"rounds": 1, "subset": 0.4}, **given)
    stored = load_file("run/clients/b/predictions.safetensors")
    loss = log_loss(stored["labels"].ravel(), expit(stored["logits"].numpy().astype(float)).ravel())
    assert summary["clients"]["b"]["loss"] == pytest.approx(loss, rel=0.01)


NOISY = {"epsilon": 3, "partition": "iid"}


@pytest.mark.parametrize("method", [name for name in METHODS if METHODS[name].supports_dp])
def test_each_method_trains_and_sends_nothing_exact_about_its_training(
    tiny, traffic, monkeypatch, method
):
    # Every batch holds all the images, so between the two runs only the noise differs.
    settings = tiny | NOISY | {"method": method, "rounds": 1, "batch_size": 64}
    if method == "fedsa-lora":  # its shared matrix has no gradient in the first step
        settings["local_epochs"] = 2
    fl_sim.run(**settings)
    first = next(one for one in traffic if one.kind == "train")
    traffic_of_first_run = len(traffic)
    monkeypatch.setattr("fl_sim.client.storage.simulated_secret", lambda *_: bytes(32))
    fl_sim.run(**settings | {"out": "other noise"})
    second = next(one for one in traffic[traffic_of_first_run:] if one.kind == "train")
    assert first.up["c00"] or method == "local"
    for name, sent in first.up["c00"].items():
        update = np.linalg.norm(sent - first.down.get(name, 0))
        assert np.linalg.norm(sent - second.up["c00"][name]) >= 0.01 * update, name

    assert not any(record["left_out"] or record["train_loss"] for record in metrics("run"))
    for exchange in (one for one in traffic if one.kind == "train"):
        assert not any(report["peak_memory"] for report in json.loads(exchange.reply_text))
        assert not {"closed_form.counts", "cls_token"} & set(exchange.up["c00"])
    assert command("export", "run", "--client", "c00", "--out", "model")[0] == 0
    is_outside = "outside the differential privacy" in Path("model/model-card.md").read_text()
    assert is_outside == (method in ("fedbabu", "fedavg-ft"))


@pytest.mark.parametrize("scope", ["alone", "pooled"])
@pytest.mark.long
def test_every_method_is_scored_alone_and_pooled_on_the_same_test_images(
    each_method, scope, traffic
):
    summary = fl_sim.run(**each_method | {"rounds": 1}, scope=scope)
    assert (summary["left_out"], summary["clients_scored"]) == ([], 3)
    stored = load_file("run/clients/c01/predictions.safetensors")
    assert stored["indices"].tolist() == prepare(each_method).data["c01"]["test"].indices.tolist()
    assert scope == "pooled" or not any(one.down or any(one.up.values()) for one in traffic)
    assert command("export", "run", "--client", "c01", "--out", "model")[0] == 0
    model, images = fl_sim.load("model"), np.load(each_method["data"])["images"][stored["indices"]]
    logits = model(torch.stack([model.preprocess(image) for image in images]))
    torch.testing.assert_close(logits, stored["logits"], atol=1e-3, rtol=1e-3)
