"""Segmentation from folders to predicted masks, with each method, and on real sites."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from local_sites import NODES, fingerprints
from masks import SEGMENTING, dice, drawn, save, write_sites
from PIL import Image
from references import watch_gradients
from safetensors.torch import save_file
from samples import (
    PREFIX_ARGS,
    TINY_VIT,
    command,
    flags,
    outcome,
    page_text,
    prepare,
    private,
    read_csv,
    resolved,
    shared,
)
from torch import nn

import fl_sim
from fl_sim.data.augmentation import Augmentation
from fl_sim.methods.registry import METHODS, create_runner
from fl_sim.models.factory import create_network
from fl_sim.training import gradient_clipping

SUPPORTED = (
    *("fedavg", "fedprox", "fedbn", "fedrep", "apfl", "ditto", "lora", "ffa-lora", "fedsa-lora"),
    *("fedperfix", "fedperfix-prefix-only", "fedperfix-free-prefix"),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("masks"), structures=2)


@pytest.fixture
def settings(folder):
    return SEGMENTING | {"data": folder / "all.csv", "classes": "red,green", "rounds": 1}


@pytest.fixture
def frozen(settings):
    """Settings with weights from a file, which segmentation freezes."""
    torch.manual_seed(0)
    Path("weights").mkdir()
    save_file(create_network("vit_mini", TINY_VIT, 2, 16).state_dict(), "weights/w.safetensors")
    weights = str(Path("weights/w.safetensors").absolute())
    return settings | {"model": "vit_mini", "weights": weights, "mean": 0.5, "std": 0.5}


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.report
def test_predicts_files_reproduce_the_reported_dice_and_evaluate_agrees(frozen, folder):
    summary = fl_sim.run(**frozen | {"rounds": 6, "local_epochs": 3, "subgroups": "sex"})
    assert summary["overall"]["dice"] > 70
    assert command("export", "run", "--out", "model")[0] == 0
    tested = [row["path"] for row in read_csv("run/predictions.csv")]
    status, printed, _ = command("predict", "model", folder, "--out", "masks")
    areas = {row["path"]: row for row in csv.DictReader(io.StringIO(printed))}
    assert status == 0
    means, false_alarms = [], 0
    for label, name in enumerate(("red", "green"), 1):
        scores = []
        for path in tested:
            predicted = np.array(Image.open(f"masks/{path}")) == label
            true = np.array(Image.open(folder / path.replace("images", "masks"))) == label
            assert int(areas[str(folder / path)][f"pixels of {name}"]) == predicted.sum()
            scores += [dice(predicted, true)] if true.any() else []
            false_alarms += predicted.any() and not true.any()
        means.append(np.mean(scores))
        assert summary["overall"]["per_class"][name]["dice"] == pytest.approx(means[-1], abs=0.01)
    assert summary["overall"]["dice"] == pytest.approx(np.mean(means), abs=0.01)

    numbers = read("run/evaluation.json")
    assert numbers["overall"]["false_alarms"] == false_alarms
    assert sum(one["images"] for one in numbers["subgroups"]["sex"].values()) == len(tested)
    assert f"{np.mean(means):.1f} (" in Path("model/model-card.md").read_text()
    assert all(word in page_text("run/overlays.html") for word in ("Worst", "Typical", "Best"))
    assert "data:image/png" not in Path("model/model-card.md").read_text()
    for page in ("run/report.html", "model/model-card.md"):
        assert "ccuracy" not in page_text(page)

    evaluated = fl_sim.evaluate("model", data=folder / "all.csv", out="scores")
    assert evaluated["overall"]["dice"] == pytest.approx(numbers["overall"]["dice"], abs=0.01)
    assert Path("scores/overlays.html").exists()


@pytest.mark.parametrize("method", SUPPORTED)
def test_each_method_trains_and_its_export_gives_its_score(frozen, folder, method):
    summary = fl_sim.run(**frozen | {"method": method})
    assert not summary["left_out"]
    assert command("export", "run", "--client", "a", "--out", "model")[0] == 0
    assert read("model/model.json")["facts"]["scores"]["dice"][0] == pytest.approx(
        summary["clients"]["a"]["dice"], abs=0.01
    )
    has_own_decoder = "head.classify.weight" in private("run", "a")
    assert has_own_decoder == (method.startswith("fedperfix") or method in ("fedrep", "fedsa-lora"))


@pytest.mark.parametrize("method", sorted(METHODS.keys() - set(SUPPORTED)))
def test_any_other_method_refuses_it_before_training(settings, method):
    with pytest.raises(fl_sim.InputError, match="does not take task segmentation"):
        fl_sim.run(**settings | {"method": method})
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"head_init": "closed-form"}, "no closed-form head"),
        ({"data": "digits"}, "needs files of images and masks"),
        ({"model": "test_resnet", "model_args": {}}, "tokens of a plain ViT"),
        ({"method": "fedrep", "backbone_lr": 0}, "shares only the backbone"),
        ({"positive": "red"}, "has none"),
    ],
)
def test_what_it_cannot_do_is_refused(settings, change, cause):
    with pytest.raises(fl_sim.InputError, match=cause):
        fl_sim.run(**settings | change)


def test_prefix_experts_are_scored_on_a_site_that_was_left_out(frozen, folder, monkeypatch):
    monkeypatch.setattr("fl_sim.methods.a2xp_experts.PROBE_ROUNDS", 2)
    given = {"method": "a2xp", "method_args": PREFIX_ARGS, "data": folder, "target": "c"}
    summary = fl_sim.run(**frozen | given | {"augment": "flip-rotate"})
    assert command("export", "run", "--out", "model")[0] == 0
    there = fl_sim.evaluate("model", data=folder / "c", out="scores")
    assert there["overall"]["dice"][0] == pytest.approx(summary["target_dice"], abs=0.01)
    assert shared("run")["experts.0.up"].any() and shared("run")["keys.weight"].any()


@pytest.mark.parametrize("change", [{}, {"method": "lora", "method_args": "depth=1"}])
def test_cached_tokens_give_the_plain_result_and_need_room_on_the_disk(
    frozen, change, monkeypatch, caplog
):
    given = frozen | change | {"optimizer": "sgd"}
    fl_sim.run(**given | {"cache_dir": "roomy"})
    usage = shutil.disk_usage(".")._replace(free=2**31)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    fl_sim.run(**given | {"cache_dir": "full", "out": "plain"})
    assert list(Path("roomy").rglob("*.tokens")) and not list(Path("full").rglob("*.tokens"))
    assert "no room for the network's tokens" in caplog.text
    torch.testing.assert_close(shared("run"), shared("plain"), atol=1e-5, rtol=0)


def test_backbone_lr_is_the_rate_of_the_backbone_alone(frozen):
    step = frozen | {"optimizer": "sgd", "batch_size": 100, "lr": 1}
    before = prepare(step | {"backbone_lr": 1}).initial
    moved = {}
    for rate in (1, 0.25):
        fl_sim.run(**step | {"backbone_lr": rate, "out": f"run{rate}"})
        moved[rate] = {k: v.numpy() - before[k] for k, v in shared(f"run{rate}").items()}
    for name, full in moved[1].items():
        factor = 1 if name.startswith("head.") else 0.25
        assert moved[0.25][name] == pytest.approx(factor * full, abs=1e-6)
    assert moved[1]["blocks.0.mlp.fc1.weight"].any()


@pytest.mark.parametrize("names", ["crop-flip", "flip-rotate", "test_segmentation_turn:turn"])
def test_augmentation_moves_masks_with_their_images(names, monkeypatch):
    Path("test_segmentation_turn.py").write_text(
        "from torchvision.transforms import v2\nturn = v2.RandomHorizontalFlip(1)\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    rng = np.random.default_rng(0)
    masks = np.array([drawn(rng, 2, (24, 24))[1] for _ in range(8)], np.int64)
    augmentation = Augmentation(names)
    pixels, shifted = augmentation.shifted(100 * masks[..., None], masks, rng)
    images = torch.tensor(pixels).movedim(3, 1).float()
    images, moved = augmentation.transformed(images, torch.tensor(shifted), rng)
    assert (images[:, 0] / 100).round().tolist() == moved.tolist() != masks.tolist()


def test_under_epsilon_each_images_gradient_is_its_own(frozen, monkeypatch):
    """Dice over a batch would let one patient change another's gradient, after clipping."""
    compared, passes = [], watch_gradients(monkeypatch)
    plain = gradient_clipping._per_image_gradients

    def checked(parameters, loss_of, positions):
        together = plain(parameters, loss_of, positions)
        alone = plain(parameters, loss_of, positions[:1])
        if len(positions) > 1:
            compared.append(([one[0] for one in together], [one[0] for one in alone]))
        return together

    monkeypatch.setattr(gradient_clipping, "_per_image_gradients", checked)
    assert not fl_sim.run(**frozen | {"method": "lora", "epsilon": 8})["left_out"]
    assert compared
    for together, alone in compared:
        torch.testing.assert_close(together, alone, atol=1e-4, rtol=1e-3)
    for _, by_hooks, by_autograd in passes:
        summed = [one.sum(dim=0) for one in by_hooks]
        torch.testing.assert_close(summed, by_autograd, atol=1e-4, rtol=1e-3)


def test_under_epsilon_masks_are_augmented_too(settings):
    prepared = prepare(settings | {"epsilon": 8, "augment": "flip-rotate"})
    runner = create_runner(prepared.plan.job, torch.device("cpu"))
    loader = runner.loader(prepared.data["a"], "train")
    forward = loader.forward_with_targets(nn.Identity(), None, np.random.default_rng(0))
    images, masks = forward(np.arange(len(loader)))
    assert ((images[:, 0] > 0) == (masks == 1)).float().mean() > 0.97
    assert not torch.equal(masks, loader.targets_at(np.arange(len(loader))))


@pytest.mark.parametrize(
    "change",
    [{"method": "fedperfix", "augment": "crop"}, {"scope": "pooled"}, {"aggregator": "fedadam"}],
)
def test_resuming_is_exact(frozen, change):
    fl_sim.run(**frozen | change | {"rounds": 2, "out": "whole"})
    for rounds in (1, 2):
        fl_sim.run(**frozen | change | {"rounds": rounds})
    assert outcome("run") == outcome("whole")


def test_a_run_that_starts_from_another_keeps_its_weights_and_its_frozen_backbone(frozen):
    fl_sim.run(**frozen)
    settings = resolved({"init_from": "run", "method": "fedprox"})
    assert (settings.weights, settings.backbone_lr) == (frozen["weights"], 0)


def small_unet(classes):
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, classes, 1))


def test_a_network_of_your_own_may_return_a_smaller_map(settings):
    own = settings | {"model": small_unet, "model_args": {}, "lr": 0.05, "local_epochs": 20}
    assert fl_sim.run(**own | {"method": "fedrep"})["overall"]["dice"] > 50
    assert set(private("run", "a")) == {"2.weight", "2.bias"}


@pytest.mark.report
def test_a_site_whose_masks_are_all_empty_has_no_dice_and_not_a_zero(settings):
    write_sites("data", "ab")
    for mask in Path("data/b/masks").iterdir():
        save(mask, 0 * np.array(Image.open(mask)))
    status, printed, _ = command("run", *flags(settings | {"data": "data/all.csv", "classes": "x"}))
    summary = read("run/summary.json")
    assert (status, summary["clients"]["b"]["dice"]) == (0, None) and "n/a" in printed
    assert summary["dice_mean"] == summary["dice_worst"] == summary["clients"]["a"]["dice"]


@pytest.mark.report
def test_fl_sim_data_draws_the_masks(folder):
    assert (
        command("data", "--task", "segmentation", "--data", folder / "all.csv", "--out", "x")[0]
        == 0
    )
    assert "Masks of a" in page_text("x/data.html")


def test_predict_refuses_what_would_lose_a_mask(frozen, folder):
    fl_sim.run(**frozen)
    command("export", "run", "--out", "model")
    both = folder / "a/images", folder / "b/images"
    assert "with --out" in command("predict", "model", both[0])[2]
    assert "would both get the mask" in command("predict", "model", *both, "--out", "x")[2]
    assert command("predict", "model", both[0], "--out", "model")[0] == 2
    assert not Path("x").exists()


@pytest.mark.long
def test_the_onnx_file_gives_the_models_maps(frozen):
    import onnxruntime

    fl_sim.run(**frozen | {"method": "lora"})
    assert command("export", "run", "--out", "model", "--onnx")[0] == 0
    images = torch.randn(3, 3, 16, 16)
    maps = onnxruntime.InferenceSession("model/model.onnx").run(None, {"images": images.numpy()})
    assert maps[0] == pytest.approx(fl_sim.load("model")(images).detach().numpy(), abs=1e-4)


@pytest.mark.long
@pytest.mark.report
def test_compare_judges_by_dice_and_scores_each_model_at_each_site(frozen):
    given = {key: value for key, value in frozen.items() if key not in ("method", "out")}
    given |= {"rounds": 4, "local_epochs": 3, "candidates": "fedavg,fedbn", "test_fraction": 0.4}
    numbers = fl_sim.compare(**given, out="comparison")
    assert (numbers["score"], numbers["learned"], len(numbers["candidates"])) == ("dice", True, 4)
    alone = read(
        Path("comparison", numbers["candidates"]["fedavg, alone"]["folder"], "summary.json")
    )
    assert numbers["candidates"]["fedavg, alone"]["validation"] == alone["val_score"]
    assert alone["val_score"] != alone["val_dice"]  # the pooled score, and not the clients' mean
    assert numbers["cross_site"]["a"]["a"][0] == pytest.approx(alone["clients"]["a"]["dice"])
    assert numbers["cross_site"]["a"]["b"] and "AUC" not in page_text("comparison/report.html")


@pytest.fixture
def hospitals(sites):
    """Point the real sites at images with masks."""
    write_sites("scans", NODES, each=24)

    def point(**policy):
        for site in NODES:
            sites.point(site, Path("scans", site), {"task": "segmentation"}, **policy)

    point()
    return point


ON_SITES = {"task": "segmentation", "method": "fedavg", "image_size": 16}


def test_real_sites_give_the_simulations_bits_and_send_only_sums(sites, hospitals):
    summary = sites.train(**ON_SITES | {"method": "fedbn", "val_fraction": 0.2})
    simulation = {"data": "scans", "partition": "domain", "out": "simulated", "val_fraction": 0.2}
    simulated = fl_sim.run(**SEGMENTING | simulation | {"method": "fedbn"})
    assert outcome("run", False)["tensors"] == outcome("simulated", False)["tensors"]
    assert summary["overall"] == simulated["overall"]
    assert not [file for name in ("overlays*", "predictions*") for file in Path("run").rglob(name)]
    assert command("report", "a")[0] == 0 and list(Path("a").rglob("overlays.html"))


def test_secure_aggregation_gives_the_plain_decoder(sites, hospitals):
    for site in NODES:
        command("pin", site, *fingerprints())
    given = ON_SITES | {"rounds": 1, "optimizer": "sgd"}
    sites.train(**given)
    sites.train(**given, secure_aggregation=True, out="secure")
    torch.testing.assert_close(shared("secure"), shared("run"), atol=1e-5, rtol=0)


def test_a_site_with_min_count_sends_no_count_of_misses_or_false_alarms(sites, hospitals):
    hospitals(min_count=3)
    summary = sites.train(**ON_SITES, rounds=1)
    scores = summary["clients"]["a"]
    assert scores["dice"] is not None and summary["overall"] is None
    assert (scores["miss_rate"], scores["false_alarm_rate"]) == (None, None)


def test_evaluate_and_data_ask_real_sites(sites, hospitals, frozen):
    fl_sim.run(**frozen | {"data": write_sites("own", "d") / "all.csv", "classes": "x"})
    command("export", "run", "--out", "model")
    hospitals(evaluate=True, statistics=True)
    there = fl_sim.evaluate("model", federation="kit", site_timeout=0.01, out="there")
    here = fl_sim.evaluate("model", data="scans", out="here")
    assert there["overall"]["dice"] == pytest.approx(here["overall"]["dice"], abs=0.01)
    assert not Path("there/overlays.html").exists()
    assert command("data", "--task", "segmentation", "--federation", "kit", "--out", "d")[0] == 0


@pytest.mark.report
def test_a_site_with_a_limit_sends_a_noised_dice_whose_interval_has_its_own(
    sites, hospitals, seeded_noise
):
    hospitals(epsilon=1000, test_fraction=0.5)
    summary = sites.train(**ON_SITES, epsilon=200, local_epochs=3)
    assert summary["overall"]["noised"] and summary["overall"]["hd95"] is None
    assert command("report", "run")[0] == 0
    for site in NODES:
        assert command("report", site)[0] == 0
        (own,) = Path(site).rglob("evaluation.json")
        _, low, high = read("run/evaluation.json")["clients"][site]["dice"]
        assert low <= read(own)["overall"]["dice"][0] <= high
