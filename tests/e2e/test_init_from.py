"""Updating a model: `init-from` keeps the earlier weights, and each earlier patient's split."""

import json
import shutil
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from clinic import RUN, export, point_sites, rows_where, write_clinic
from safetensors.numpy import load_file
from samples import TINY, outcome

import fl_sim
from fl_sim.data.selections import load_selections
from fl_sim.utils.errors import InputError

HERE = {"engine": "inline", "device": "cpu"}
STILL = HERE | {"lr": 1e-30, "optimizer": "sgd", "rounds": 1}
"""Settings under which a run ends with the weights that it starts from."""


def splits(run):
    """Map each image's path to its split."""
    return {
        images.cache.describe(index): split
        for data in load_selections(Path(run, "split.safetensors")).values()
        for split, images in data.items()
        for index in images.indices
    }


def logits(folder):
    images = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return fl_sim.load(folder)(images).detach()


@pytest.mark.parametrize("more", [{}, {"epsilon": 8}, {"columns": "group="}])
def test_earlier_patients_keep_their_split_and_new_ones_are_split(pretrained, more):
    data = write_clinic("all.csv", range(60))
    fl_sim.run(**pretrained | RUN | more, data=data, out="first")
    before = splits("first")
    write_clinic("all.csv", range(10, 160))  # the same file, so the earlier cache is replaced
    summary = fl_sim.run(**HERE, init_from="first", seed=1, out="second")
    after = splits("second")
    assert {path: after[path] for path in before.keys() & after.keys()}.items() <= before.items()
    new = [split for path, split in after.items() if path not in before]
    assert len(new) == 200 and 30 <= new.count("test") <= 70 and 20 <= new.count("val") <= 60
    assert summary["method"] == "closed-form" and not any(
        "not known" in w for w in summary["warnings"]
    )
    write_clinic("all.csv", range(160))  # the first ten come back, and their run is gone
    shutil.rmtree("first")
    fl_sim.run(**HERE, init_from="second", seed=2, out="third")
    assert splits("third") == before | after


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"method": "fedavg"}, {}),
        ({"method": "fedperfix", "method_args": "hidden=4"}, {}),
        ({"method": "apfl", "method_args": "alpha=1"}, {}),
        ({"method": "lora", "head_init": "closed-form"}, {}),
        ({"method": "lora"}, {"method": "fedavg"}),
        ({"method": "fedavg"}, {"method": "lora"}),
        ({"method": "closed-form"}, {"method": "lora"}),
        ({"method": "fedavg", "scope": "alone"}, {}),
    ],
)
@pytest.mark.parametrize("source", ["first", "first-model"])
def test_a_run_starts_from_the_very_model_that_the_earlier_one_ended_with(
    pretrained, first, second, source
):
    data = write_clinic("all.csv", range(30))
    fl_sim.run(**pretrained | first, data=data, out="first")
    export("first", "first-model", "--client", "a")
    fl_sim.run(**STILL | second, init_from=source, data=data, out="second")
    shutil.rmtree("first")
    Path("second").rename("moved")
    export("moved", "second-model", "--client", "a")
    torch.testing.assert_close(logits("second-model"), logits("first-model"), atol=1e-4, rtol=1e-4)


def test_the_card_gives_the_lineage_and_the_privacy_that_it_spent(pretrained):
    data = write_clinic("all.csv", range(60))
    fl_sim.run(**pretrained | RUN, epsilon=3, data=data, out="first")
    fl_sim.run(**HERE, init_from="first", epsilon=2, out="second")
    summary = fl_sim.run(**HERE, init_from=export("second", "model"), data=data, out="third")
    card = Path("model/model-card.md").read_text()
    first = json.loads(Path("first/run.json").read_text())["job"]["run_id"]
    assert f"| {first} | closed-form | 1 | its run | ε = 3, δ = 1e-05, in a simulation |" in card
    assert "they add up to ε = 5 and δ = 2e-05" in card
    assert any("voids the earlier guarantee" in text for text in summary["warnings"])
    assert any("not known which patients trained" in text for text in summary["warnings"])
    assert "its export | ε = 2" in Path(export("third", "last"), "model-card.md").read_text()
    tested = [
        {p for p, split in splits(run).items() if split == "test"} for run in ("first", "third")
    ]
    scored = fl_sim.evaluate("last", data=data, report=False)
    assert scored["checked"] and scored["overall"]["images"] == len(tested[0] & tested[1])


def test_an_updated_run_resumes_to_the_same_bits(pretrained):
    data = write_clinic("all.csv", range(30))
    fl_sim.run(**pretrained, method="fedavg", data=data, out="first")
    settings = HERE | {"init_from": "first", "method": "fedsa-lora", "fraction": 0.5}
    fl_sim.run(**settings, rounds=3, out="whole")
    fl_sim.run(**settings, rounds=1, out="resumed")
    fl_sim.run(**settings, rounds=3, out="resumed")
    assert outcome("whole")["tensors"] == outcome("resumed")["tensors"]
    fl_sim.run(**pretrained | {"rounds": 3}, method="fedavg", data=data, out="first")
    with pytest.raises(InputError, match="the model in init-from"):
        fl_sim.run(**settings, rounds=4, out="resumed")


def test_what_cannot_be_continued_is_refused_and_other_classes_get_a_new_head(pretrained):
    data = write_clinic("all.csv", range(30))
    fl_sim.run(**pretrained, method="fedperfix-prefix-only", data=data, out="first")
    for given, message in [
        ({"method": "fedavg"}, "has no place for its"),
        ({"out": "first"}, "Give the new run its own"),
        ({"init_from": "eyes"}, "not a run's folder, nor an exported model's"),
    ]:
        with pytest.raises(InputError, match=message):
            fl_sim.run(**HERE | {"init_from": "first", "out": "second"} | given)
    fewer = rows_where(data, "fewer.csv", lambda row: row["label"] != "0")
    summary = fl_sim.run(**HERE, init_from="first", data=fewer, out="second")
    assert any("so the classifier starts afresh" in text for text in summary["warnings"])
    export("first", "model", "--client", "a")
    with pytest.raises(InputError, match="give its folder as `init-from`"):
        fl_sim.run(**TINY, weights="model/model.safetensors", data=data)


@pytest.mark.long
def test_real_sites_update_to_the_simulations_bits_with_a_new_site(sites):
    settings = {"method": "fedperfix", "method_args": "hidden=4"}
    point_sites(sites, write_clinic("all.csv", range(60), sites="abc"))
    sites.train(("a", "b"), **settings, out="real-first")
    two = rows_where("all.csv", "two.csv", lambda row: row["client"] != "c")
    fl_sim.run(**TINY, **settings, data=two, out="first")
    point_sites(sites, data := write_clinic("all.csv", range(120), sites="abc"))
    summary = sites.train(init_from="real-first", out="real-second")
    fl_sim.run(**HERE, init_from="first", data=data, out="second")
    assert outcome("real-second", states=False) == outcome("second", states=False) | {
        "summary": ANY
    }
    assert not any("cannot keep" in text for text in summary["warnings"])
    card = Path(export("a", "at-a"), "model-card.md").read_text()
    torch.testing.assert_close(logits("at-a"), logits(export("second", "model", "--client", "a")))
    assert "Descends from" in card
    shutil.rmtree("b/runs")
    summary = sites.train(init_from="real-second", out="real-third")
    assert any(text.startswith("b cannot keep the earlier") for text in summary["warnings"])
    with pytest.raises(InputError, match="must be an earlier run"):
        sites.train(init_from="model", out="other")


@pytest.mark.long
def test_a_limited_site_never_starts_from_private_weights_that_had_no_noise(sites):
    point_sites(sites, data := write_clinic("all.csv", range(90), sites="abc"))
    sites.train(method="fedperfix-prefix-only", out="plain")
    point_sites(sites, data, epsilon=100)
    settings = {"epsilon": 8, "lr": 1e-30, "optimizer": "sgd", "rounds": 1}
    summary = sites.train(**settings, init_from="plain", out="limited")
    assert any("cannot keep the earlier" in text for text in summary["warnings"])
    sites.train(**settings | {"lr": 0.1}, method="fedperfix-prefix-only", out="trained")
    sites.train(**settings, init_from="trained", out="continued")

    def head(run):
        run_id = json.loads(Path(run, "run.json").read_text())["job"]["run_id"]
        return load_file(f"a/runs/{run_id}/evaluated.safetensors")["head.weight"]

    assert not np.allclose(head("limited"), head("plain"), atol=1e-3)
    np.testing.assert_array_equal(head("continued"), head("trained"))
