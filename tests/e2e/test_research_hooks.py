"""A model for each client, logged values, client samplers, augmentation and training bytes."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from samples import command, metrics, outcome, page_text, shared
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fl_sim
from fl_sim.data.augmentation import Augmentation
from fl_sim.runs.folder import RunFolder


def interrupted_in_each_round(settings, monkeypatch):
    commit, attempts = RunFolder.commit, []

    def dying_once(folder, state):
        if state.round and state.round not in attempts:
            attempts.append(state.round)
            raise KeyboardInterrupt
        commit(folder, state)

    monkeypatch.setattr(RunFolder, "commit", dying_once)
    for _ in range(settings["rounds"]):
        with pytest.raises(KeyboardInterrupt):
            fl_sim.run(**settings)
    return fl_sim.run(**settings)


@pytest.mark.parametrize("more", [{}, {"patience": 1, "val_fraction": 0.2, "rounds": 8, "lr": 0.1}])
def test_returning_each_clients_head_equals_keeping_it_private(tiny, more):
    given = tiny | {"rounds": 3} | more
    ours = fl_sim.run(**given, method="fedavg", aggregator="research:OwnHeads")
    theirs = fl_sim.run(**given | {"out": "private"}, method="partial")
    assert ours["clients"] == theirs["clients"]
    assert (ours["reported_round"] < ours["rounds"]) == bool(more)
    assert len(list(Path("run/client-models").iterdir())) == (6 if more else 3)
    assert "give --client" in command("export", "run", "--out", "model")[2]
    for run in ("run", "private"):
        assert command("export", run, "--client", "c01", "--out", f"{run}-model")[0] == 0
    exported = [load_file(f"{run}-model/model.safetensors") for run in ("run", "private")]
    torch.testing.assert_close(*exported, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("fault", "cause"), [("shape", "in its shape"), ("nan", "NaN"), ("name", "which is no client")]
)
def test_wrong_tensors_for_a_client_stop_the_run_and_name_the_aggregator(tiny, fault, cause):
    with pytest.raises(fl_sim.RunError, match=f"OwnHeads.*{cause}"):
        fl_sim.run(
            **tiny,
            method="fedavg",
            aggregator="research:OwnHeads",
            aggregator_args=f"fault={fault}",
        )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"method": "fedamp", "secure_aggregation": True}, "no sum hides it"),
        ({"aggregator": "research:OwnHeads", "secure_aggregation": True}, "each site's update"),
        ({"method": "fedamp", "aggregator": "median"}, "aggregator of its own"),
        ({"client_sampler": "research:Same", "epsilon": 3}, "Leave out `client-sampler`"),
        ({"client_sampler": "research:Same", "secure_aggregation": True}, "every round"),
        ({"client_sampler": "research:Counting"}, "not a subclass of fl_sim.ClientSampler"),
        ({"client_sampler": "research:Wrong", "client_sampler_args": "names=c9"}, "unlike c9"),
        ({"client_sampler": "research:Wrong", "client_sampler_args": "names=c00+c00"}, "twice"),
        ({"client_sampler": "research:Wrong", "client_sampler_args": "share=2"}, "at most 1"),
        ({"client_sampler": "research:Absent", "client_sampler_args": "answer=0.3"}, "True or"),
        ({"client_sampler": fl_sim.ClientSampler()}, "arguments as `client_sampler_args`"),
        ({"augment": "color"}, "colour"),
        ({"augment": "research:images_only"}, "must return two tensors"),
        ({"augment": "research:missing"}, "cannot import"),
        ({"augment": "research:mirror_at_random", "epsilon": 3}, "one image affect another"),
        ({"augment": "research:mirror_at_random", "federation": "kit"}, "calls no function"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tiny, change, cause):
    with pytest.raises(fl_sim.InputError, match=cause):
        fl_sim.run(**tiny | {"method": "fedavg"} | change)
    assert not Path("run").exists()


@pytest.mark.report
def test_logged_values_reach_every_output_and_change_no_score(tiny):
    summary = fl_sim.run(**tiny, method="research:Counting", tensorboard=True)
    clients = summary["clients"].values()
    assert summary["logged"] == pytest.approx(
        {
            "eval/accuracy": summary["accuracy_mean"],
            "eval/images": np.mean([one["n_test"] for one in clients]),
            "train/images per class": np.mean([one["n_train"] / 3 for one in clients]),
            "train/steps": np.mean([math.ceil(one["n_train"] / 8) for one in clients]),
        }
    )
    plain = fl_sim.run(**tiny | {"out": "plain"}, method="fl_sim:Method")
    assert summary["clients"] == plain["clients"]
    events = EventAccumulator("run/tensorboard").Reload().Scalars("logged/eval/accuracy")
    by_round = [record["logged"]["eval/accuracy"] for record in metrics("run")]
    assert [event.value for event in events] == pytest.approx(by_round)
    assert "The method's own values" in page_text("run/report.html")


def test_a_sampler_that_overrides_nothing_changes_no_bit(tiny):
    given = tiny | {"clients": 4, "fraction": 0.5}
    fl_sim.run(**given)
    fl_sim.run(**given | {"out": "same"}, client_sampler="research:Same")
    assert outcome("same") == outcome("run")


def test_a_client_that_drops_out_only_downloads_and_a_slow_one_takes_fewer_steps(tiny):
    given = tiny | {"clients": 2, "partition": "iid", "local_epochs": 2, "quorum": 1}
    summary = fl_sim.run(**given, method="research:Counting", client_sampler="research:Flaky")
    size = sum(tensor.nbytes for tensor in shared("run").values())
    for record in metrics("run"):
        assert (record["trained"], record["dropped_out"]) == (["c01"], ["c00"])
        assert (record["bytes_up"], record["bytes_down_training"]) == (size, 2 * size)
    assert summary["clients"]["c01"]["n_train"] == 36  # two epochs of five batches
    assert summary["logged"]["train/steps"] == 4 and not summary["left_out"]


def test_random_dropouts_and_augmentation_resume_to_the_same_bits(tiny, monkeypatch):
    given = tiny | {"method": "fedamp", "rounds": 6, "client_sampler": "research:Flaky"}
    given |= {"client_sampler_args": "rate=0.5"}
    given |= {"augment": "crop,flip-rotate,colour,research:mirror_at_random"}
    fl_sim.run(**given)
    assert {len(record["trained"]) for record in metrics("run")} == {0, 1, 2}
    interrupted_in_each_round(given | {"out": "again"}, monkeypatch)
    assert outcome("again") == outcome("run")


def test_an_augmentation_may_change_the_labels_and_an_edit_to_it_stops_a_resume(tiny, monkeypatch):
    given = tiny | {"method": "fedavg", "partition": "iid"}
    fl_sim.run(**given, augment="research:everything_is_class_one")
    logits = load_file("run/clients/c00/predictions.safetensors")["logits"]
    assert (logits.argmax(1) == 1).all()
    monkeypatch.syspath_prepend(Path.cwd())
    Path("dimming.py").write_text("def dim(images, targets):\n    return images / 2, targets\n")
    import dimming

    fl_sim.run(**given | {"out": "dim"}, augment=dimming.dim)
    Path("dimming.py").write_text("def dim(images, targets):\n    return images / 30, targets\n")
    with pytest.raises(fl_sim.InputError, match="has changed"):
        fl_sim.run(**given | {"out": "dim", "rounds": 3}, augment=dimming.dim)


def test_flip_rotate_gives_all_eight_orientations_and_colour_differs_by_image():
    images = 255 * torch.rand(1, 3, 4, 4).expand(200, -1, -1, -1)
    rng, targets = np.random.default_rng(0), torch.zeros(200)
    turned, _ = Augmentation("flip-rotate").transformed(images, targets, rng)
    expected = [one.rot90(k, (1, 2)) for one in (images[0], images[0].mT) for k in range(4)]
    matches = np.array([[torch.allclose(one, other) for other in expected] for one in turned])
    assert (matches.sum(axis=1) == 1).all() and matches.any(axis=0).all()
    coloured, _ = Augmentation("colour").transformed(images, targets, rng)
    assert len(coloured.mean(dim=(1, 2, 3)).unique()) > 190 and coloured.max() <= 255


def test_training_bytes_equal_a_count_by_hand_whatever_eval_every_is(tiny):
    given = tiny | {"method": "fedavg", "clients": 4, "fraction": 0.5, "rounds": 3}
    often = fl_sim.run(**given)
    rarely = fl_sim.run(**given | {"out": "rarely"}, eval_every=9)
    # The patches, the class token and five positions, two blocks, the norm and the head.
    numbers = (48 * 16 + 16) + 6 * 16 + 2 * (12 * 16**2 + 13 * 16) + 2 * 16 + (16 * 3 + 3)
    for summary in (often, rarely):
        assert summary["bytes_down_training"] == summary["bytes_up"] == 3 * 2 * 4 * numbers
    assert often["bytes_down"] > rarely["bytes_down"] > rarely["bytes_down_training"]


def test_a_run_in_which_everyone_always_drops_out_says_so(tiny):
    summary = fl_sim.run(**tiny, client_sampler="research:Absent")
    assert any("no client trained" in warning for warning in summary["warnings"])
    summary = fl_sim.run(**tiny | {"out": "some"}, client_sampler="research:Same")
    assert not any("no client trained" in warning for warning in summary["warnings"])


def test_fedproto_logs_no_distance_before_it_has_prototypes_and_names_mixed_labels(tiny):
    fl_sim.run(**tiny, method="fedproto")
    first, second = (record.get("logged", {}) for record in metrics("run"))
    assert "train/prototype_distance" not in first and second["train/prototype_distance"] > 0
    with pytest.raises((fl_sim.InputError, fl_sim.RunError), match="`augment` mix labels"):
        fl_sim.run(**tiny | {"out": "mixed"}, method="fedproto", augment="research:soft_labels")
