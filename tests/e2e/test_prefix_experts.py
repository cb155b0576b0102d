import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from references import feature_by_hand, logits_by_hand, weights_by_hand
from samples import (
    CLASSES,
    PREFIX_ARGS,
    TINY,
    TINY_RESNET,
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
from fl_sim.models.experts import ExpertMixture, Keys
from fl_sim.reports.costs import count_flops

SOURCES = ("art", "photo", "sketch")
FRAME_ARGS = {"form": "frame", "expert_steps": 3}


@pytest.fixture
def prefix(tiny_a2xp):
    return tiny_a2xp | {"method_args": PREFIX_ARGS}


def with_arguments(settings, **arguments):
    return settings | {"method_args": settings["method_args"] | arguments}


def finished_model(settings):
    prepared = prepare(settings)
    summary = fl_sim.run(**settings)
    model = create_runner(prepared.plan.job, torch.device("cpu"), speedups=False).model
    model.load_state_dict(shared(settings["out"]), strict=False)
    return model, prepared.data, summary


def tensors(selection):
    images = torch.from_numpy(selection.cache.pixels[selection.indices]).permute(0, 3, 1, 2)
    return images / 127.5 - 1, torch.from_numpy(selection.labels(CLASSES))


def test_an_expert_is_adam_on_its_own_domain_against_the_closed_form_head(prefix, tmp_path):
    settings = prefix | {"batch_size": 100}
    start = prepare(settings).initial
    model, data, _ = finished_model(settings)
    head = {"method": "closed-form", "method_args": "", "partition": "domain", "out": "head"}
    fl_sim.run(**settings | head)
    torch.testing.assert_close(
        model.network.head.weight.data, shared("head")["head.weight"], atol=1e-2, rtol=1e-3
    )
    names = ("down", "down_bias", "up", "up_bias")
    expert = {n: torch.tensor(start[f"experts.1.{n}"], requires_grad=True) for n in names}
    adam, (images, labels) = (
        torch.optim.Adam(expert.values(), 0.03),
        tensors(data["photo"]["train"]),
    )
    for _ in range(3):
        features = torch.stack([feature_by_hand(model.network, x, [expert], [1]) for x in images])
        adam.zero_grad()
        cross_entropy(model.network.head(features), labels).backward()
        adam.step()
    # Adam magnifies the rounding of gradients that are nearly zero, so compare by the median.
    assert expert["up"].abs().median() > 0.01
    assert (model.experts[1]["up"] - expert["up"]).abs().median() < 1e-4


@pytest.mark.parametrize(
    "mode",
    [{}, {"server_data": 0.25}, {"scope": "pooled"}, {"server_data": 0.25, "augment": "crop"}],
    ids=["federated", "server", "pooled", "augmented"],
)
@pytest.mark.long
def test_an_images_own_expert_is_hidden_in_training_and_validation(prefix, mode, monkeypatch):
    seen, classify = [], ExpertMixture.classify_mixed

    def spy(self, images, weights):
        if not images.is_meta and images.any():
            seen.extend(zip(images, weights.detach(), strict=True))
        return classify(self, images, weights)

    monkeypatch.setattr(ExpertMixture, "classify_mixed", spy)
    monkeypatch.setattr("fl_sim.data.augmentation._draw_shifts", lambda *_: ())
    _, data, _ = finished_model(prefix | mode)
    hidden = {}
    for party in data.values():
        for split, selection in party.items():
            for image, index in zip(tensors(selection)[0], selection.indices, strict=True):
                for _, weights in (one for one in seen if torch.allclose(one[0], image, atol=1e-4)):
                    names = tuple(SOURCES[at] for at in np.flatnonzero(weights == 0))
                    own = (selection.cache.columns["domain"][index],)
                    hidden.setdefault(split, set()).add("own" if names == own else names)
    assert hidden == {"train": {"own"}, "val": {"own"}, "test": {()}}


def test_the_mixer_descends_the_loss_of_the_experts_that_an_image_may_see(prefix):
    settings = prefix | {"batch_size": 100, "rounds": 1, "optimizer": "sgd", "lr": 1.0}
    model, data, _ = finished_model(settings)
    trained, model.keys = model.keys, Keys(3, 16, 1)
    for name in SOURCES:  # which are of one size, so the mean is a plain one
        images, labels = tensors(data[name]["train"])
        visible = [other != name for other in SOURCES]
        logits = torch.stack([logits_by_hand(model, image, visible) for image in images])
        (cross_entropy(logits, labels) / 3).backward()
    assert trained.bias.abs().max() > 1e-4
    for after, before in zip(trained.parameters(), model.keys.parameters(), strict=True):
        torch.testing.assert_close(after.data, -before.grad, atol=1e-5, rtol=1e-2)


def test_clients_of_one_domain_are_hidden_together(prefix, traffic):
    split = {"partition": "domain-dirichlet", "clients": 6, "min_samples": 6, "rounds": 1}
    fl_sim.run(**prefix | split)
    (sent,) = [one.up["art-1"] for one in traffic if one.phase == "mixer" and "art-1" in one.up]
    assert (sent["keys.bias"] != 0).tolist() == [False, False, True, True, True, True]


def test_a_client_sends_statistics_then_its_own_expert_then_the_keys(prefix, traffic):
    fl_sim.run(**prefix)
    sent = {one.phase: set(one.up["photo"]) for one in traffic if "photo" in one.up}
    assert sent == {
        "closed-form": {"closed_form.products", "closed_form.sums", "closed_form.counts"},
        "closed-form choice": {"closed_form.losses"},
        "experts": {f"experts.1.{name}" for name in ("down", "down_bias", "up", "up_bias")},
        "mixer": {"keys.weight", "keys.bias"},
    }


def test_in_server_mode_no_client_receives_anothers_expert_or_the_keys(prefix, traffic):
    fl_sim.run(**prefix, server_data=0.25)
    for one in traffic:
        for client in one.task["versions"]:
            allowed = ("closed_form.", "network.head.", f"experts.{SOURCES.index(client)}.")
            assert all(name.startswith(allowed) for name in one.down)
    assert shared("run")["keys.weight"].any()


def test_the_averaged_control_has_all_the_experts_size_and_averages_plainly(prefix, traffic):
    fl_sim.run(**with_arguments(prefix, prompts="averaged"))
    final, experts = shared("run"), prepare(prefix | {"out": "other"}).initial
    for name in ("down", "up"):
        assert final[f"experts.0.{name}"].numel() == 3 * experts[f"experts.0.{name}"].size
    last = [
        sent["experts.0.up"]
        for one in traffic
        for sent in one.up.values()
        if "experts.0.up" in sent
    ]
    assert len(last) == 6
    np.testing.assert_allclose(final["experts.0.up"], np.mean(last[3:], axis=0), atol=1e-6)


@pytest.mark.report
@pytest.mark.parametrize(
    ("arguments", "phases"),
    [
        (PREFIX_ARGS, ["experts", "mixer", "mixer"]),
        (PREFIX_ARGS | {"mixing": "constant"}, ["experts", "mixer"]),
        (PREFIX_ARGS | {"prompts": "random"}, ["mixer", "mixer"]),
        (PREFIX_ARGS | {"prompts": "averaged"}, ["averaged", "averaged"]),
        (FRAME_ARGS, ["experts", "mixer", "mixer"]),
    ],
)
@pytest.mark.parametrize("mode", [{}, {"server_data": 0.25}], ids=["federated", "server"])
@pytest.mark.long
def test_each_control_exports_the_model_that_scored_the_target(prefix, arguments, phases, mode):
    settings = prefix | mode | {"method_args": arguments}
    if mode and phases[0] == "averaged":
        with pytest.raises(fl_sim.InputError, match="no mixer to train"):
            fl_sim.run(**settings)
        return
    summary = fl_sim.run(**settings)
    assert [record["phase"] for record in metrics("run")][2:] == phases
    assert "GFLOPs" in Path("run/report.html").read_text()
    assert command("export", "run", "--out", "model")[0] == 0
    rows = csv.DictReader(io.StringIO(command("predict", "model", f"{prefix['data']}/toon")[1]))
    right = [Path(row["path"]).parent.name == row["label"] for row in rows]
    assert 100 * np.mean(right) == pytest.approx(summary["target_accuracy"])


def test_predict_shows_the_weights_of_images_that_have_no_labels(prefix):
    model, _, _ = finished_model(prefix | {"target": ""})
    shutil.copytree(write_classes(Path("labelled"), seed=50) / "dot", "new")
    command("export", "run", "--out", "model")
    status, output, _ = command("predict", "model", "new", "--expert-weights")
    header, *rows = csv.reader(io.StringIO(output))
    assert (status, len(rows)) == (0, 8)
    assert header[3:] == [f"weight of {name}" for name in (*SOURCES, "toon")]
    for path, _, _, *weights in rows:
        by_hand = weights_by_hand(model, fl_sim.load("model").preprocess(path), [1] * 4)
        assert list(map(float, weights)) == pytest.approx([w.item() for w in by_hand], abs=1e-5)
    assert len({row[3] for row in rows}) > 1


@pytest.mark.parametrize(
    ("change", "client", "expected"),
    [
        (
            {"method_args": {"head_rounds": 1, "embedder": "test_resnet", "experts": 2}},
            [],
            "of photo\n",
        ),
        ({"server_data": 0.25}, ["--client", "art"], "this model has one expert"),
        ({"method": "fedavg", "method_args": "", "clients": 2}, [], "only an A2XP mixer"),
    ],
)
def test_only_a_mixer_has_weights_to_show(prefix, change, client, expected):
    fl_sim.run(**prefix | change)
    command("export", "run", *client, "--out", "model")
    _, output, errors = command("predict", "model", f"{prefix['data']}/toon", "--expert-weights")
    assert expected in output + errors


@pytest.mark.parametrize("mode", [{}, {"server_data": "own"}], ids=["federated", "server"])
@pytest.mark.long
def test_real_sites_give_the_simulations_bits(sites, mode):
    write_domains(Path("own"), ["a", "elsewhere"], each=4)
    settings = {"method": "a2xp", "method_args": PREFIX_ARGS, "classes": list(CLASSES)} | mode
    sites.train(**settings)
    fl_sim.run(**TINY | settings, data="data", out="simulated")
    assert outcome("run", states=False)["tensors"] == outcome("simulated", states=False)["tensors"]
    assert command("export", "b", "--out", "model")[0] == 0


def test_the_papers_form_solves_for_a_closed_form_head_in_place_of_training_one(tiny_a2xp):
    fl_sim.run(**tiny_a2xp, head_init="closed-form")
    assert [one["phase"] for one in metrics("run")][2:] == ["experts", "mixer", "mixer"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method_args": "form=prefixes"}, "'paper', 'prefix' or 'frame'"),
        ({"method_args": "form=prefix,gain=1"}, "with form=prefix has no argument 'gain'"),
        ({"head_init": "random"}, "needs `head-init` closed-form"),
        ({"scope": "alone"}, "no other experts to mix"),
        (TINY_RESNET, "no attention layers"),
        (
            {"data": "two", "partition": "domain-dirichlet", "clients": 2, "min_samples": 5},
            "'art' is the only one",
        ),
    ],
)
def test_mistakes_name_their_cause(prefix, tmp_path, change, message):
    write_domains(tmp_path / "two", ["art", "toon"])
    status, _, errors = command("run", *flags(prefix | change))
    assert (status, errors.count("error:")) == (2, 1)
    assert message in errors


def test_the_targets_images_cannot_be_the_servers(prefix):
    with pytest.raises(fl_sim.InputError, match="holds 24 of the 24 images of the target 'toon'"):
        fl_sim.run(**prefix, server_data=Path(prefix["data"], "toon"))


def test_a_run_says_when_the_servers_images_hide_no_expert_and_validate_on_few(prefix):
    notes = prepare(prefix | {"server_data": write_classes(Path("own"), seed=9)}).plan.notes
    assert "no expert is hidden" in notes[-1] and "val_accuracy rests on 2." in notes[-2]
    assert not any("hidden" in note for note in prepare(prefix | {"server_data": 0.2}).plan.notes)


def test_a_mixer_that_no_client_scored_does_not_get_the_experts_scores(prefix):
    fl_sim.run(**prefix | {"target": ""}, server_data=0.2, cache_dir="cache")
    assert "scoring this model" in command("export", "run", "--out", "scored")[2]
    shutil.rmtree("cache")
    assert command("export", "run", "--out", "model")[0] == 0
    assert "has not been scored" in Path("model/model-card.md").read_text()


@pytest.mark.parametrize("server_data", ["", 0.3])
@pytest.mark.parametrize("better", ["equal", "attention"])
@pytest.mark.long
def test_validation_chooses_between_equal_weights_and_attention(
    prefix, monkeypatch, better, server_data
):
    def score(state):
        return float(state.shared["keys.weight"].any() == (better == "attention"))

    monkeypatch.setattr("fl_sim.server.early_stopping.validation_score", score)
    given = prefix | {"rounds": 1, "server_data": server_data}
    summary = fl_sim.run(**with_arguments(given, mixing="chosen"))
    assert bool(shared("run")["keys.weight"].any()) == (better == "attention")
    assert summary["reported_round"] == (4 if better == "equal" else 5)
    if better == "equal":
        equal = fl_sim.run(**with_arguments(given, mixing="constant") | {"out": "constant"})
        for key in ("target_accuracy", "val_accuracy"):
            assert summary[key] == equal[key]


def test_a_mixer_that_validation_chooses_costs_what_attention_does(prefix):
    chosen, attention = (
        count_flops(prepare(with_arguments(prefix, mixing=one)).plan)
        for one in ("chosen", "attention")
    )
    assert chosen == attention and chosen.training > chosen.inference
