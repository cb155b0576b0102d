"""The head from summed statistics, against scikit-learn and against the formulas."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from samples import TINY, TINY_RESNET, command, outcome, prepare, scored, shared
from scipy.special import log_softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import fl_sim
from fl_sim.methods.registry import create_runner


@pytest.fixture
def closed(tiny):
    return tiny | {"method": "closed-form", "val_fraction": 0.2}


def features(settings):
    """By split and client: the features, through timm's own methods, and the labels."""
    prepared, source = prepare(settings), np.load(settings["data"])
    network = create_runner(prepared.plan.job, torch.device("cpu"), speedups=False).model.eval()
    with torch.no_grad():
        images = torch.from_numpy(source["images"]).permute(0, 3, 1, 2) / 127.5 - 1
        z = network.forward_head(network.forward_features(images), pre_logits=True).double().numpy()
    return {
        split: {
            name: (z[one[split].indices], source["labels"][one[split].indices])
            for name, one in prepared.data.items()
            if name in prepared.plan.split_sizes
        }
        for split in ("train", "val", "test")
    }


def joined(by_client):
    return tuple(map(np.concatenate, zip(*by_client.values(), strict=True)))


def discriminant(data, shrinkage):
    return LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage).fit(*data)


def test_the_head_is_scikit_learns_discriminant_on_the_pooled_features(closed):
    summary = fl_sim.run(**closed, method_args="shrinkage=0.3,temperature=1")
    data = features(closed)
    reference = discriminant(joined(data["train"]), 0.3)
    assert summary["rounds"] == 1
    for client, (z, _) in data["test"].items():
        expected = log_softmax(reference.decision_function(z), axis=1)
        np.testing.assert_allclose(scored(client), expected, atol=0.02, rtol=1e-3)


@pytest.mark.parametrize("prior", ["federation", "own", "none"])
def test_the_temperature_divides_the_logits_before_a_prior_is_added(closed, prior):
    fl_sim.run(**closed, method_args=f"shrinkage=0.5,temperature=20,smoothing=2,{prior=}")
    data = features(closed)
    reference = discriminant(joined(data["train"]), 0.5)
    for client, (z, _) in data["test"].items():
        counts = {"federation": reference.priors_, "none": np.ones(3)}.get(
            prior, np.bincount(data["train"][client][1], minlength=3) + 2
        )
        logits = (reference.decision_function(z) - np.log(reference.priors_)) / 20 + np.log(counts)
        np.testing.assert_allclose(scored(client), log_softmax(logits, axis=1), atol=2e-3)


def test_the_ridge_rule_is_fed3rs(closed):
    fl_sim.run(**closed, method_args="rule=ridge,shrinkage=0.2,temperature=1,prior=none")
    data = features(closed)
    z, labels = joined(data["train"])
    ridge = 0.2 / 0.8 * np.square(z).sum() / z.shape[1]
    weights = np.linalg.solve(z.T @ z + ridge * np.eye(z.shape[1]), z.T @ np.eye(3)[labels])
    logits = data["test"]["c00"][0] @ (weights / np.linalg.norm(weights, axis=0))
    np.testing.assert_allclose(scored("c00"), log_softmax(logits, axis=1), atol=1e-3)


def test_the_shrinkage_is_the_one_with_the_least_validation_loss(closed):
    fl_sim.run(**closed, method_args="temperature=32")
    data, losses = features(closed), {}
    z, labels = joined(data["val"])
    for shrinkage in (0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9):
        reference = discriminant(joined(data["train"]), shrinkage)
        prior = np.log(reference.priors_)
        logs = log_softmax((reference.decision_function(z) - prior) / 32 + prior, axis=1)
        losses[shrinkage] = -logs[np.arange(len(z)), labels].sum()
    stored = shared("run")
    assert stored["closed_form.losses"].ravel() == pytest.approx(list(losses.values()), rel=0.01)
    assert stored["closed_form.choice"][0] == pytest.approx(min(losses, key=losses.get))


def test_federated_equals_pooled_and_alone_equals_each_clients_own_discriminant(closed):
    for scope in ("federated", "pooled"):
        fl_sim.run(**closed | {"out": scope}, scope=scope)
    np.testing.assert_allclose(
        *(scored("c01", out) for out in ("federated", "pooled")), atol=0.02, rtol=1e-3
    )
    even = closed | {"partition": "iid"}
    summary = fl_sim.run(**even, scope="alone", method_args="shrinkage=0.5,temperature=1")
    data = features(even)
    assert summary["bytes_up"] == summary["bytes_down"] == 0
    for client, (z, _) in data["test"].items():
        expected = log_softmax(
            discriminant(data["train"][client], 0.5).decision_function(z), axis=1
        )
        np.testing.assert_allclose(scored(client), expected, atol=0.02, rtol=1e-3)


def test_a_class_with_no_training_image_is_never_predicted(closed):
    summary = fl_sim.run(**closed, classes="0,1,2,absent", method_args="prior=own")
    assert [row[3] for row in summary["overall"]["confusion"]] == [0] * 4
    assert summary["overall"]["accuracy"] > 50


def test_statistics_travel_once_and_never_back_to_a_client(tiny, traffic):
    fl_sim.run(**tiny | TINY_RESNET, method="fedrep", head_init="closed-form")
    sent = [set(one.up["c00"]) for one in traffic if one.kind == "train"]
    assert sent[0] == {f"closed_form.{name}" for name in ("products", "sums", "counts")}
    assert sent[1] == {"closed_form.losses"}
    assert not any("closed_form" in name for names in sent[2:] for name in names)
    assert not any(sent[0] & set(one.down) for one in traffic)


@pytest.mark.parametrize(
    "given",
    [
        {"method": "closed-form", "method_args": "prior=own"},
        {"method": "closed-form", "scope": "alone"},
        {
            "method": "lora",
            "head_init": "closed-form",
            "schedule": "cosine",
            "class_weights": "balanced",
        },
        {"method": "ffa-lora"},
        {"method": "fedsa-lora", "head_init": "closed-form", "patience": 1, "select_by": "auc"},
    ],
    ids=lambda given: "-".join(map(str, given.values())),
)
@pytest.mark.long
def test_real_sites_give_the_simulations_bits_and_its_export(sites, given):
    sites.train(**given)
    fl_sim.run(**TINY | given, data="data", partition="domain", out="simulated")
    assert outcome("run", states=False) == outcome("simulated", states=False)
    assert "repeat" not in command("export", "b", "--out", "real-model")[2]
    command("export", "simulated", "--client", "b", "--out", "model")
    np.testing.assert_equal(*(load_file(f"{m}/model.safetensors") for m in ("model", "real-model")))


def test_classes_that_a_client_alone_lacks_are_not_taken_for_divergence(closed):
    summary = fl_sim.run(**closed | {"data": "digits", "alpha": 0.1}, scope="alone")
    assert "diverged" not in str(summary["warnings"])


def test_without_validation_the_prior_does_not_drown_the_ridge_rule(closed):
    settings = closed | {"data": "digits", "method_args": "rule=ridge", "model_args": ""}
    chosen = fl_sim.run(**settings | {"out": "chosen"})["overall"]["accuracy"]
    summary = fl_sim.run(**settings | {"val_fraction": 0})
    assert summary["overall"]["accuracy"] > chosen / 2 > 20
    assert "no validation images" in str(summary["warnings"])


def test_a_run_says_when_training_never_beat_the_head(closed):
    given = {"method": "fedavg", "head_init": "closed-form", "lr": 1, "select_by": "loss"}
    summary = fl_sim.run(**closed | given, patience=1)
    assert (summary["reported_round"], "no trained round beat" in summary["warnings"][-1]) == (
        2,
        True,
    )
