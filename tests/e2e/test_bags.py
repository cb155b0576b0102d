"""Several images with one label: pooling, splits, privacy and prediction."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from local_sites import NODES
from masks import SEGMENTING, dice, save, write_sites
from PIL import Image
from references import watch_gradients
from samples import TINY, command, outcome, read_csv, shared, split_of

import fl_sim
from fl_sim.methods.registry import METHODS
from fl_sim.models.bag_pooling import AttentionHead


def write_bags(root, bags=36, sizes=(1, 2, 11), sites="ab"):
    """Write <site>/<class>/<bag>/ folders and a manifest. One image of an ill bag has a spot."""
    rng, rows = np.random.default_rng(0), ["path,label,bag,client"]
    for bag in range(bags):
        label, site = ("well", "ill")[bag % 2], sites[bag // 2 % len(sites)]
        size = sizes[bag % len(sizes)]
        decisive = rng.integers(size) if label == "ill" else -1
        for number in range(size):
            pixels = rng.integers(0, 90, (8, 8, 3)) + rng.integers(0, 100, 3)
            name = "spot" if number == decisive else "plain"
            pixels[2:6, 2:6] = 255 if name == "spot" else pixels[2:6, 2:6]
            path = f"{site}/{label}/b{bag}/{number}-{name}.png"
            save(Path(root, path), pixels.astype(np.uint8))
            rows.append(f"{path},{label},b{bag},{site}")
    Path(root, "bags.csv").write_text("\n".join(rows) + "\n")
    return Path(root, "bags.csv")


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_bags(tmp_path_factory.mktemp("bags"))


@pytest.fixture
def bags(manifest, pretrained):
    return pretrained | {"data": manifest, "method": "fedavg", "rounds": 1, "out": "run"}


def predicted(*words):
    status, printed, errors = command("predict", "model", *words)
    assert status == 0, errors
    return list(csv.DictReader(io.StringIO(printed)))


@pytest.mark.report
@pytest.mark.parametrize("method", ["closed-form", "lora"])
def test_a_bag_is_one_example_whose_features_are_its_images_mean(bags, manifest, method):
    summary = fl_sim.run(**bags | {"method": method})
    sizes = summary["clients"].values()
    assert sum(one["n_train"] + one["n_val"] + one["n_test"] for one in sizes) == 36
    command("export", "run", "--out", "model")
    model = fl_sim.load("model")
    for row in read_csv("run/predictions.csv"):
        (folder,) = manifest.parent.glob(f"*/*/{row['path']}")
        images = torch.stack([model.preprocess(file) for file in folder.iterdir()])
        mean = model.network.forward_head(model.network.forward_features(images), True).mean(0)
        expected = model.network.head(mean).softmax(dim=0)[0].item()
        assert float(row["probability of ill"]) == pytest.approx(expected, abs=1e-4)
    (row,) = predicted(folder, "--probabilities")
    assert float(row["probability of ill"]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"a2xp", "meta-prompt"}))
def test_each_method_trains_on_bags(bags, method):
    assert not fl_sim.run(**bags | {"method": method, "augment": "crop", "partition": "manifest"})[
        "left_out"
    ]


def test_prefix_experts_train_on_bags(bags):
    given = {"method": "a2xp", "method_args": "form=prefix,expert_steps=2", "partition": "manifest"}
    assert not fl_sim.run(**bags | given)["left_out"]


@pytest.mark.long
def test_attention_beats_the_mean_and_weighs_the_deciding_image_most(bags):
    given = bags | {"data": write_bags("data", 120, (20,)), "backbone_lr": 0}
    given |= {"rounds": 10, "local_epochs": 5}
    mean = fl_sim.run(**given | {"out": "mean"})["overall"]["auc"]
    assert fl_sim.run(**given | {"pooling": "attention"})["overall"]["auc"] > max(95, mean + 10)
    command("export", "run", "--out", "model")
    rows = predicted("data/a/ill", "--image-weights")
    by_bag = [rows[start : start + 20] for start in range(0, len(rows), 20)]
    heaviest = [max(bag, key=lambda row: float(row["weight"]))["image"] for bag in by_bag]
    assert np.mean(["spot" in name for name in heaviest]) >= 0.9
    assert sum(float(row["weight"]) for row in by_bag[0]) == pytest.approx(1, abs=1e-4)


def test_attention_starts_from_a_classifier_that_prefers_no_image():
    outputs = AttentionHead(torch.nn.Linear(8, 3))(torch.randn(5, 8))
    assert not outputs[:, :3].any() and outputs[:, 3].std() > 0


def test_a_method_that_wants_domains_offers_the_manifests_clients(bags):
    with pytest.raises(fl_sim.InputError, match="set `partition` to manifest"):
        fl_sim.run(**bags | {"method": "linear-probe"})


def test_folders_make_the_same_bags_as_a_manifest(manifest):
    columns = "client=folder1,label=folder2,bag=folder3"
    splits = split_of(data=manifest), split_of(data=manifest.parent, columns=columns)
    by_name = []
    for split in splits:
        cache = split.clients["a"]["train"].cache
        by_name.append(dict(zip(cache.columns["path"], cache.digests.tolist(), strict=True)))
    assert by_name[0] == by_name[1] and len(by_name[0]) == 36


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"columns": "bag=client"}, r"the bag 'a' has two labels, in a/.*png and a/.*png"),
        ({"columns": "bag=label"}, "the bag 'well' has two clients"),
        ({"columns": "bag=", "pooling": "attention"}, "attention is for bags"),
        ({"method": "closed-form", "pooling": "attention"}, "trains a head on frozen features"),
        ({"slices": 3}, "are for volumes"),
    ],
)
def test_what_bags_cannot_do_is_refused(bags, change, cause):
    with pytest.raises(fl_sim.InputError, match=cause):
        fl_sim.run(**bags | change)


@pytest.mark.parametrize("change", [{"method": "lora"}, {"pooling": "attention"}])
def test_under_epsilon_a_whole_bags_gradient_is_clipped_as_one(bags, change, monkeypatch):
    checked = watch_gradients(monkeypatch)
    assert not fl_sim.run(**bags | change | {"epsilon": 8})["left_out"]
    assert len(checked) > 10 and all(len(positions) == 1 for positions, _, _ in checked)
    for _, by_hooks, by_autograd in checked:
        torch.testing.assert_close([one[0] for one in by_hooks], by_autograd, atol=1e-5, rtol=1e-3)


def test_resuming_is_exact_though_large_bags_are_sampled(bags):
    fl_sim.run(**bags | {"rounds": 2, "out": "whole"})
    for rounds in (1, 2):
        fl_sim.run(**bags | {"rounds": rounds})
    assert outcome("run") == outcome("whole")


def test_real_sites_give_the_simulations_bits_and_a_limit_counts_bags(sites, seeded_noise):
    write_bags("bags", 72, sites=list(NODES))
    own = {"columns": "label=folder1,bag=folder2"}
    for site in NODES:
        sites.point(site, Path("bags", site), own)
    sites.train(method="fedavg", pooling="attention")
    fl_sim.run(**TINY, data="bags/bags.csv", method="fedavg", pooling="attention", out="simulated")
    torch.testing.assert_close(shared("run"), shared("simulated"), atol=0, rtol=0)
    for site in NODES:
        sites.point(site, Path("bags", site), own, epsilon=1000)
    summary = sites.train(method="fedavg", epsilon=500, rounds=1, out="limited")
    counted = [one["n_train"] + one["n_val"] + one["n_test"] for one in summary["clients"].values()]
    assert counted == pytest.approx([24] * 3, abs=4)


@pytest.mark.report
def test_the_dice_of_a_bag_of_files_is_over_the_whole_bag():
    write_sites("data", "ab", each=24)
    fl_sim.run(**SEGMENTING, data="data/all.csv", columns="bag=group")
    command("export", "run", "--out", "model")
    command("predict", "model", "data", "--out", "masks")
    for row in read_csv("run/predictions.csv"):
        site, first = row["path"][0], 2 * int(row["path"][1:])
        predicted, true = (
            np.vstack([Image.open(folder.format(site, first + n)) for n in (0, 1)]) > 0
            for folder in ("masks/{}/images/{}.png", "data/{}/masks/{}.png")
        )
        assert float(row["dice"]) == pytest.approx(dice(predicted, true), abs=0.01)


def with_patients(manifest, name, patient_of, keep=range(1000)):
    """Write a manifest's bags again, with a patient for each."""
    rows = ["path,label,bag,client,group"]
    for row in read_csv(manifest):
        number = int(row["bag"][1:])
        if number in keep:
            cells = manifest.parent / row["path"], row["label"], row["bag"], row["client"]
            rows.append(",".join(map(str, (*cells, f"p{patient_of(number)}"))))
    Path(name).write_text("\n".join(rows) + "\n")
    return name


def test_bags_are_independent_unless_they_share_a_patient_or_are_copies():
    manifest = write_bags(Path("data").absolute(), 24, (2,), "a")
    for copy, original in zip(
        *(sorted(Path(f"data/a/well/b{n}").iterdir()) for n in (20, 2)), strict=True
    ):
        copy.write_bytes(original.read_bytes())
    cache = split_of(data=with_patients(manifest, "m.csv", lambda bag: bag // 2)).cache
    bags = {}
    for name, unit in zip(cache.columns["path"], cache.independent_units, strict=True):
        bags.setdefault(unit, []).append(int(name[1:]))
    pairs = [[bag, bag + 1] for bag in range(0, 24, 2) if bag not in (2, 20)]
    assert sorted(map(sorted, bags.values())) == sorted([*pairs, [2, 3, 20, 21]])


def test_evaluate_scores_every_new_patients_bag_and_its_interval_counts_them(bags, manifest):
    summary = fl_sim.run(**bags | {"data": with_patients(manifest, "old.csv", int, range(20))})
    command("export", "run", "--out", "model")
    tested = sum(client["n_test"] for client in summary["clients"].values())
    both = fl_sim.evaluate("model", data=with_patients(manifest, "all.csv", int), report=False)
    without_ids = fl_sim.evaluate("model", data=manifest, report=False)
    assert both["overall"]["images"] == 16 + tested
    assert both["overall"]["accuracy"] == without_ids["overall"]["accuracy"]
