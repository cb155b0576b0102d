"""Volumes from NIfTI, DICOM and MedMNIST's files, to scores and to masks on their own grids."""

import csv
import io
import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from local_sites import NODES, entries
from masks import SEGMENTING, dice
from PIL import Image
from samples import TINY, command, outcome, page_text, read_csv, said, shared, split_of
from scipy import ndimage
from volumes import reoriented, save_multi_frame, save_nifti, save_series

import fl_sim
from fl_sim.data.inventory_cache import decoded
from fl_sim.settings.fields import validate
from fl_sim.site.split import listed_images
from fl_sim.site.state import SiteState
from fl_sim.tasks.registry import task_for
from fl_sim.training.trainer import Trainer

SPACING = (0.8, 1.1, 3.0)
AFFINE = np.diag([*SPACING, 1])


def scan(seed, shape=(14, 18, 6)):
    """Noise with a bright box, and the box's mask."""
    rng = np.random.default_rng(seed)
    mask = np.zeros(shape, np.uint8)
    x, y, z = rng.integers(1, 6), rng.integers(1, 8), rng.integers(0, 3)
    mask[x : x + 6, y : y + 8, z : z + 3] = 1
    return (rng.integers(0, 200, shape) + 700 * mask.astype(int)).astype(np.int16), mask


def write_site(root, seeds):
    for seed in seeds:
        for folder, values in zip(("images", "labels"), scan(seed), strict=True):
            Path(root, folder).mkdir(parents=True, exist_ok=True)
            save_nifti(Path(root, folder, f"case{seed}.nii.gz"), values, AFFINE)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("volumes")
    for number, site in enumerate(NODES):
        write_site(root / site, range(100 * number, 100 * number + 10))
    return root


@pytest.fixture
def segmenting(data):
    return SEGMENTING | {"data": data, "partition": "domain", "rounds": 1}


def predicted(*words):
    status, printed, errors = command("predict", "model", *words)
    assert status == 0, errors
    return list(csv.DictReader(io.StringIO(printed)))


def in_every_form(values):
    """Save one volume in five ways, and return the paths."""
    turned = reoriented(values, AFFINE, (2, 0, 1), (True, False, True))
    Path("forms").mkdir()
    save_nifti("forms/plain.nii.gz", values, AFFINE)
    save_nifti("forms/turned.nii", *turned)
    save_series(Path("forms/axial"), values, AFFINE)
    save_series(Path("forms/coronal"), *turned)
    save_multi_frame("forms/frames.dcm", *turned)
    return sorted(Path("forms").iterdir())


def surface_distances(one, other):
    edges = [region & ~ndimage.binary_erosion(region) for region in (one, other)]
    return ndimage.distance_transform_edt(~edges[1], SPACING)[edges[0]]


@pytest.mark.report
def test_a_volume_is_scored_in_3d_and_gets_one_mask_however_it_is_saved(segmenting, data):
    summary = fl_sim.run(**segmenting | {"rounds": 3})
    assert summary["overall"]["dice"] > 70
    assert (
        f"on {len(read_csv('run/predictions.csv'))} volumes." in Path("run/report.html").read_text()
    )
    command("export", "run", "--out", "model")
    for number, row in enumerate(read_csv("run/predictions.csv")):
        (written,) = predicted(data / row["path"], "--out", f"masks{number}")
        ours = nibabel.load(written["mask"]).get_fdata() > 0
        true = nibabel.load(data / row["path"].replace("images", "labels")).get_fdata() > 0
        hd95 = max(
            np.percentile(surface_distances(*both), 95) for both in [(ours, true), (true, ours)]
        )
        assert (float(row["dice"]), float(row["hd95"])) == pytest.approx(
            (dice(ours, true), hd95), abs=1e-3
        )
        millilitres = ours.sum() * np.prod(SPACING) / 1000
        assert float(written["millilitres of 1"]) == pytest.approx(millilitres, abs=1e-3)

    masks = [
        nibabel.load(row["mask"]) for row in predicted(*in_every_form(scan(7)[0]), "--out", "out")
    ]
    upright = [nibabel.as_closest_canonical(mask) for mask in masks]
    assert len(masks) == 5 and upright[0].get_fdata().any()
    for mask in upright:
        assert mask.get_fdata().tolist() == upright[0].get_fdata().tolist()
        assert mask.affine == pytest.approx(AFFINE, abs=1e-3)
    own, ours = nibabel.load("forms/turned.nii"), nibabel.load("out/turned.nii.gz")
    assert ours.shape == own.shape and ours.affine == pytest.approx(own.affine)
    scores = fl_sim.evaluate("model", data=data, out="scores")["overall"]
    assert scores["dice"][0] == pytest.approx(summary["overall"]["dice"], abs=0.01)


def write_classes(save):
    for seed in range(12):
        folder = Path("data", ("dim", "lit")[seed % 2])
        folder.mkdir(parents=True, exist_ok=True)
        values, mask = scan(seed)
        save(folder / f"v{seed}", values if seed % 2 else values * (1 - mask), seed)


CLASSIFYING = TINY | {"method": "fedavg", "data": "data", "partition": "iid", "clients": 1}


def test_a_classifier_gives_one_answer_however_a_volume_is_saved():
    write_classes(lambda path, values, _: save_nifti(f"{path}.nii.gz", values, AFFINE))
    fl_sim.run(**CLASSIFYING, slices=2, axes="all", out="run")
    command("export", "run", "--out", "model")
    rows = predicted(*in_every_form(scan(7)[0]), "--probabilities")
    assert len(rows) == 5 and len({row["probability of lit"] for row in rows}) == 1
    assert len(predicted("forms/axial", "--image-weights")) == 6
    assert (
        "trained on volumes" in command("predict", "model", next(Path("forms/axial").iterdir()))[2]
    )


def cache_of(**settings):
    split = split_of(**CLASSIFYING | {"image_size": 16, "min_samples": 1} | settings)
    return split, split.clients["c00"]["train"].cache


@pytest.mark.parametrize("asking", [{"slices": "all"}, {"columns": "bag=SeriesInstanceUID"}])
def test_series_in_one_folder_are_told_apart_and_equal_their_nifti_files(asking):
    write_classes(lambda path, values, _: save_nifti(f"{path}.nii.gz", values, AFFINE))
    expected = sorted(cache_of()[1].digests)
    shutil.rmtree("data")
    write_classes(
        lambda path, values, seed: save_series(path.parent, values, AFFINE, prefix=f"s{seed}-")
    )
    save_series(Path("data/lit"), scan(50)[0], AFFINE, prefix="x", ImageType=["LOCALIZER"])
    split, cache = cache_of(**asking)
    assert sorted(cache.digests) == expected
    assert "skipped 6 localizer images" in said(split)
    split, cache = cache_of()
    assert len(cache.digests) == 13 * 6 and "give `--slices all`" in said(split)


def test_a_gap_in_a_series_is_named():
    write_classes(lambda path, values, _: save_series(path, values, AFFINE, shuffled=False))
    sorted(Path("data/lit/v3").iterdir())[2].unlink()
    with pytest.raises(fl_sim.InputError, match=r"lit/v3: .*gap"):
        cache_of(slices="all")


def test_slices_are_spread_over_the_part_that_is_not_empty():
    volumes = np.zeros((12, 16, 16, 16), np.uint8)
    volumes[..., 4:12] = 100 + np.arange(4, 12)
    np.savez("cubes.npz", images=volumes, labels=np.arange(12) % 2)
    _, cache = cache_of(data="cubes.npz", slices=4)
    assert cache.read(cache.images_of(5))[:, 0, 0, 0].tolist() == [105, 107, 109, 111]
    assert len(cache_of(data="cubes.npz", slices=4, axes="0,1,2")[1].images_of(5)) == 12


def test_the_default_slices_are_those_that_were_acquired_and_upright():
    values = np.zeros((4, 16, 16), np.int16)
    values[:, :, -4:] = 100  # the top of the head
    thick = np.diag([5, 1, 1, 1])
    write_classes(lambda path, _, seed: save_nifti(f"{path}.nii", values + seed, thick))
    _, cache = cache_of()
    slices = cache.read(cache.images_of(0))
    assert len(slices) == 4 and slices[0, :, 0, 0].tolist() == [255] * 4 + [0] * 12


def test_ct_is_windowed_and_other_volumes_among_it_get_a_warning():
    hounsfield = np.full((16, 16, 2), -1000, np.int16)
    hounsfield[8:] = 40
    write_classes(lambda path, *_: save_nifti(f"{path}.nii", hounsfield, AFFINE))
    assert np.unique(cache_of()[1].pixels[0]).tolist() == [0, 128]
    save_nifti("data/lit/v1.nii", hounsfield + 1024, AFFINE)
    assert "not recognized as CT, and are scaled by their percentiles: lit/v1.nii" in said(
        cache_of()[0]
    )


def test_the_decathlons_and_nnunets_modalities_are_the_same_channels():
    for seed in range(10):
        values, mask = scan(seed)
        both = np.stack([values, scan(seed + 50)[0]], axis=-1)
        files = {"d/imagesTr/c{}": both, "d/labelsTr/c{}": mask, "n/labelsTr/c{}": mask}
        files |= {"n/imagesTr/c{}_0000": both[..., 0], "n/imagesTr/c{}_0001": both[..., 1]}
        for name, own in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            save_nifti(name.format(seed) + ".nii.gz", own, AFFINE)
    Path("d/dataset.json").write_text(json.dumps({"labels": {"0": "background", "1": "box"}}))
    Path("n/dataset.json").write_text(json.dumps({"labels": {"background": 0, "box": 1}}))
    (split, one), (_, other) = (cache_of(data=root, task="segmentation") for root in "dn")
    assert one.digests.tolist() == other.digests.tolist() and split.classes == ("background", "box")
    assert one.pixels[..., 1].any() and not one.pixels[..., 2].any()
    fl_sim.run(**CLASSIFYING | {"data": "n", "task": "segmentation", "rounds": 1}, out="run")
    command("export", "run", "--out", "model")
    assert predicted("n/imagesTr", "--out", "out")[3]["mask"].endswith("/out/c3.nii.gz")


def write_channels(root, names):
    for seed in range(10):
        values, mask = scan(seed)
        save_nifti(f"{root}/labelsTr/c{seed}.nii.gz", mask, AFFINE)
        for number, channel in enumerate((values, scan(seed + 50)[0])):
            save_nifti(f"{root}/imagesTr/c{seed}_000{number}.nii.gz", channel, AFFINE)
    described = {"labels": {"background": 0, "box": 1}, "channel_names": dict(enumerate(names))}
    Path(root, "dataset.json").write_text(json.dumps(described))


def test_channels_that_dataset_json_names_in_another_order_are_refused(sites):
    write_channels("own", ["T2", "ADC"])
    fl_sim.run(**CLASSIFYING | {"data": "own", "task": "segmentation", "rounds": 1}, out="first")
    command("export", "first", "--out", "model")
    assert "channels are T2 and ADC, in order" in Path("model/model-card.md").read_text()
    assert "taken for T2 and ADC" in command("predict", "model", "own/imagesTr", "--out", "out")[2]
    write_channels("other", ["adc", "T2"])
    with pytest.raises(fl_sim.InputError, match="channels adc, T2, and the model has T2, ADC"):
        fl_sim.evaluate("model", data="other")
    for site, folder in zip(NODES, ("own", "own", "other"), strict=True):
        sites.point(site, Path(folder), {"task": "segmentation"})
    with pytest.raises(fl_sim.InputError, match="c has the channels adc, T2, and b has T2, ADC"):
        sites.train(task="segmentation", method="fedavg", image_size=16)


def test_a_mask_may_have_another_orientation_but_not_another_grid():
    write_site("data", range(10))
    before = cache_of(task="segmentation")[1].masks.digests.tolist()
    mask = scan(3)[1]
    save_nifti("data/labels/case3.nii.gz", *reoriented(mask, AFFINE, (1, 0, 2), (True,) * 3))
    save_series(Path("data/images/case3"), scan(3)[0], AFFINE)
    Path("data/images/case3.nii.gz").unlink()
    assert cache_of(task="segmentation")[1].masks.digests.tolist() == before
    save_nifti("data/labels/case3.nii.gz", mask, AFFINE + np.eye(4, k=3))
    with pytest.raises(
        fl_sim.InputError, match=r"case3.nii.gz is on another grid than images/case3"
    ):
        cache_of(task="segmentation")


def test_batches_count_slices_and_privacy_counts_volumes(segmenting, monkeypatch):
    fit, seen = Trainer.fit, []

    def counted(trainer, model):
        seen.append((fit(trainer, model), trainer._dp_sgd))

    monkeypatch.setattr(Trainer, "fit", counted)
    volumes = fl_sim.run(**segmenting | {"batch_size": 6})["clients"]["a"]["n_train"]
    assert seen[0][0] == volumes
    seen.clear()
    summary = fl_sim.run(**segmenting | {"epsilon": 8, "batch_size": 100, "out": "private"})
    trained = sorted(one["n_train"] for one in summary["clients"].values())
    assert sorted(np.bincount(dp.units).tolist() for _, dp in seen) == [[6] * n for n in trained]
    assert summary["privacy"]["unit"] == "volume"
    command("export", "private", "--out", "model")
    assert "for each volume" in Path("model/model-card.md").read_text()


@pytest.mark.report
def test_a_comparison_of_volumes_counts_volumes(segmenting):
    given = {key: value for key, value in segmenting.items() if key != "method"}
    given |= {"model": "vit_mini", "candidates": "fedavg", "rounds": 3, "out": "compared"}
    numbers = fl_sim.compare(**given)
    winner = Path("compared", numbers["candidates"][numbers["winner"]]["folder"])
    clients = json.loads((winner / "summary.json").read_text())["clients"]
    tested = sum(one["n_test"] for one in clients.values())
    assert f"from {tested} test volumes" in numbers["summary"][1]
    assert "each volume counts as one" in Path("compared/report.html").read_text()


def test_resuming_is_exact_and_real_sites_give_the_simulations_bits(segmenting, data, sites):
    fl_sim.run(**segmenting | {"rounds": 2, "out": "whole"})
    for rounds in (1, 2):
        fl_sim.run(**segmenting | {"rounds": rounds, "out": "resumed"})
    assert outcome("resumed") == outcome("whole")
    for site in NODES:
        sites.point(site, data / site, {"task": "segmentation"})
    summary = sites.train(task="segmentation", method="fedavg", image_size=16)
    torch.testing.assert_close(shared("run"), shared("whole"), atol=0, rtol=0)
    assert summary["overall"] == outcome("whole")["summary"]["overall"]


def test_a_site_with_a_limit_keeps_masks_with_their_slices_and_outlasts_a_changed_volume(sites):
    write_site("scans", range(10))
    sites.point("a", Path("scans"), {"task": "segmentation"}, epsilon=8)
    inventory = listed_images(SiteState(Path("a"))).inventory
    save_nifti("scans/images/case0.nii.gz", scan(0, (14, 19, 6))[0], AFFINE)
    settings = validate({"data": "scans", "task": "segmentation", "axes": "coronal"})
    cache = decoded(inventory, settings, task_for(settings), 16)
    assert np.diff(cache.starts).tolist() == [18] * 9 + [1]
    rows = cache.images_of(4)
    masks = np.array([cache.masks.resized(row, (16, 16)) for row in rows])
    assert dice(cache.read(rows)[..., 0] > 128, masks > 0) > 90


def hounsfield(seed):
    """Soft tissue with a bright box, and air along one side."""
    values = scan(seed)[0] // 4 - 50
    values[:, :2] = -1000
    return values


@pytest.fixture(scope="module")
def ct_model(tmp_path_factory):
    root = tmp_path_factory.mktemp("ct")
    for seed in range(12):
        save_nifti(root / "data" / "ab"[seed % 2] / f"{seed}.nii", hounsfield(seed), AFFINE)
    fl_sim.run(**CLASSIFYING | {"data": root / "data", "out": root / "run", "report": False})
    command("export", root / "run", "--out", root / "model")
    return root / "model"


def test_a_model_of_ct_windows_a_crop_without_air_as_it_does_the_same_series(ct_model):
    crop = hounsfield(20)[:, 2:]
    save_nifti("crop.nii", crop, AFFINE)
    save_series(Path("series"), crop, AFFINE, modality="CT")
    Path("series/thumbnail.png").write_bytes(b"not looked at")
    model = fl_sim.load(ct_model)
    assert torch.equal(model.preprocess_volume("crop.nii"), model.preprocess_volume("series"))
    assert model.preprocess_volume("crop.nii").shape[:2] == (6, 3)
    save_nifti("whole.nii", hounsfield(20), AFFINE)
    errors = command("predict", ct_model, "crop.nii", "whole.nii", "series")[2]
    assert "crop.nii was not recognized as CT" in errors
    assert "whole.nii" not in errors and errors.count("not recognized") == 1


def save_odd(name):
    values, image = hounsfield(20), None
    if name == "mr":
        return save_series(Path(name), values, AFFINE, modality="MR")[0].parent
    if name == "sparse":
        return save_series(Path(name), values, AFFINE, "CT", SliceThickness=1.5)[0].parent
    if name == "sagittal":
        image = nibabel.Nifti1Image(values, np.diag([3, 1, 1, 1]))
    elif name == "unoriented":
        image = nibabel.Nifti1Image(values, None)
    elif name == "two-orientations":
        image = nibabel.Nifti1Image(values, AFFINE)
        image.set_qform(np.diag([-1, 1, 1, 1]) @ AFFINE, "scanner")
    changed = {"offset": values + 1024, "mask": scan(20)[1], "slice": values[..., :1]}
    changed["resampled-mr"] = scan(20)[0] - 30
    changed["z-scored"] = (values - values.mean()) / values.std()
    nibabel.save(image or nibabel.Nifti1Image(changed[name], AFFINE), f"{name}.nii")
    return f"{name}.nii"


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("mr", "was not recognized as CT"),
        ("resampled-mr", "was not recognized as CT"),
        ("z-scored", "may be normalized"),
        ("sparse", "some may be missing"),
        ("sagittal", "has sagittal slices, and the model was trained on axial"),
        ("unoriented", "has no orientation"),
        ("two-orientations", "a qform and an sform with different orientations"),
        ("offset", "may not be in Hounsfield units"),
        ("mask", "may be blank, or a mask"),
        ("slice", "only one slice thick"),
    ],
)
def test_a_volume_that_may_be_misread_gets_a_warning(ct_model, name, warning):
    status, _, errors = command("predict", ct_model, save_odd(name))
    assert status == 0 and warning in errors


def test_a_model_of_mr_series_warns_of_pet_and_evaluate_offers_no_setting_that_it_lacks():
    write_classes(lambda path, values, _: save_series(path, values, AFFINE))
    fl_sim.run(**CLASSIFYING, slices="all", report=False, out="run")
    command("export", "run", "--out", "model")
    save_series(Path("pet"), scan(20)[0], AFFINE, modality="PT")
    save_nifti("unnamed.nii", scan(20)[0], AFFINE)
    errors = command("predict", "model", "pet", "unnamed.nii")[2]
    assert "pet has the modality PT, and the model was trained on MR" in errors
    assert "unnamed.nii" not in errors
    errors = command("evaluate", "model", "--data", "data", "--window", "40,400")[2]
    assert "note: read 12 volumes" in errors and "`axes`" not in errors
    assert "warning: `window` has no effect: none of the volumes is CT." in errors


def test_evaluate_and_predict_refuse_other_channels_and_name_part_of_a_series(ct_model):
    for seed in range(4):
        both = np.stack([hounsfield(seed)] * 2, axis=-1)
        save_nifti(f"two/{'ab'[seed % 2]}/{seed}.nii", both, AFFINE)
    evaluating = ("evaluate", ct_model, "--data", "two", "--out", "scores")
    for words in ("predict", ct_model, "two"), evaluating:
        status, _, errors = command(*words)
        assert status == 2 and "2 channels, and the model was trained on 1" in errors
    files = save_series(Path("series"), hounsfield(20), AFFINE, modality="CT")
    assert "its folder has 3 more" in command("predict", ct_model, *files[:3])[2]
    assert "its folder" not in command("predict", ct_model, *files)[2]


def test_a_window_does_not_hide_a_volume_in_other_units_nor_channels_a_time_series():
    write_classes(lambda path, _, seed: save_nifti(f"{path}.nii", hounsfield(seed), AFFINE))
    save_nifti("data/lit/v1.nii", hounsfield(1) + 1024, AFFINE)
    assert "lit/v1.nii is windowed as CT, but" in said(cache_of(window="40,400")[0])

    def save_times(path, values, _):
        image = nibabel.Nifti1Image(np.stack([values] * 3, axis=-1), AFFINE)
        image.header.set_xyzt_units("mm", "sec")
        image.header.set_zooms((*SPACING, 30))
        nibabel.save(image, f"{path}.nii")

    write_classes(save_times)
    assert "has time points, which are read as channels" in said(cache_of()[0])


def test_thin_axial_slices_stay_axial_and_mixed_planes_get_a_warning():
    thin = np.diag([0.98, 0.98, 0.625, 1])
    write_classes(lambda path, values, _: save_nifti(f"{path}.nii", values, thin))
    split, cache = cache_of()
    assert len(cache.images_of(0)) == 6 and "cut into axial slices" in said(split)
    save_nifti("data/lit/v1.nii", scan(1)[0], np.diag([1, 4, 1, 1]))
    assert "different planes, coronal and axial" in said(cache_of()[0])


@pytest.mark.report
def test_predict_joins_a_bag_of_volumes_as_training_did():
    def save_two(path, values, seed):
        save_nifti(path / "t1.nii", values, AFFINE)
        save_nifti(path / "t2.nii", scan(seed + 50)[0], AFFINE)

    write_classes(save_two)
    fl_sim.run(**CLASSIFYING, columns="label=folder1,bag=folder2", report=False, out="run")
    command("export", "run", "--out", "model")
    ours = {row["path"]: row for row in predicted("data", "--probabilities")}
    assert len(ours) == 12
    for scored in read_csv("run/predictions.csv"):
        (row,) = (row for path, row in ours.items() if Path(path).name == scored["path"])
        expected = float(scored["probability of lit"])
        assert float(row["probability of lit"]) == pytest.approx(expected, abs=1e-4)
    weights = predicted("data/lit/v1", "--image-weights")
    assert weights[7]["image"] == "data/lit/v1/t2.nii axial 1"
    assert "has 1 volume in one bag" in command("predict", "model", "data/lit/v1/t1.nii")[2]


def test_masks_that_were_saved_as_scaled_integers_are_rounded():
    write_site("data", range(10))
    before = cache_of(task="segmentation")[1].masks.digests.tolist()
    scaled = nibabel.Nifti1Image(scan(3)[1] * 254, AFFINE)
    scaled.header.set_slope_inter(1 / 255, 0)
    nibabel.save(scaled, "data/labels/case3.nii.gz")
    assert nibabel.load("data/labels/case3.nii.gz").get_fdata().max() < 1
    assert cache_of(task="segmentation")[1].masks.digests.tolist() == before
    status, _, errors = command("data", "--task", "segmentation", "--data", "data", "--slices", 4)
    assert status == 2 and "needs all its `slices`" in errors


def test_real_sites_say_how_their_volumes_are_read_unless_the_run_is_private(sites):
    for number, site in enumerate(NODES):
        for seed in range(12):
            values = hounsfield(seed + 20 * number) if number else scan(seed)[0]
            save_nifti(f"{site}/{'ab'[seed % 2]}/{seed}.nii", values, AFFINE)
        sites.point(site, Path(site), {})
    summary = sites.train(method="fedavg", rounds=1)
    assert any("some of the sites' volumes are CT" in one for one in summary["warnings"])
    sites.train(method="fedavg", rounds=1, epsilon=8, out="private")
    jobs = [json.loads(Path(run, "run.json").read_text()) for run in ("run", "private")]
    assert ['"windowed"' in json.dumps(job) for job in jobs] == [True, False]
    assert command("report", "a")[0] == 0
    assert "how its volumes are read" in page_text("a/sent.html")


ON_SITES = {"federation": "kit", "site_timeout": 0.01, "report": False}


def write_ct_sites(sites, affines, **policy):
    for site, affine in zip(NODES, affines, strict=True):
        for seed in range(12):
            save_nifti(f"{site}-ct/{'ab'[seed % 2]}/{seed}.nii", hounsfield(seed + 20), affine)
        sites.point(site, Path(f"{site}-ct"), {}, **policy)


def test_evaluate_names_the_real_site_whose_volumes_are_unlike_the_models(ct_model, sites):
    write_ct_sites(sites, [AFFINE, np.diag([3, 1, 1, 1]), AFFINE])
    warnings = fl_sim.evaluate(ct_model, **ON_SITES)["warnings"]
    (warning,) = (one for one in warnings if "slices" in one)
    assert "b's data has sagittal slices, and the model was trained on axial" in warning
    assert "how its volumes are read" in entries("b", "score")[-1]["announcement"]


@pytest.mark.parametrize("exact_scores", [False, True])
def test_a_limited_site_does_not_say_how_its_volumes_are_read(ct_model, sites, exact_scores):
    policy = {"epsilon": 8, "evaluate": True, "exact-scores": exact_scores}
    write_ct_sites(sites, [AFFINE] * 3, **policy)
    warnings = fl_sim.evaluate(ct_model, **ON_SITES, epsilon=1)["warnings"]
    assert any("could not check that the volumes of a, b, c" in one for one in warnings)
    assert "windowed" not in json.dumps(entries("a", "score"))


@pytest.mark.parametrize("policy", [{}, {"epsilon": 8, "evaluate": True}])
def test_a_real_site_with_pictures_refuses_a_model_of_volumes_and_spends_nothing(
    ct_model, sites, policy
):
    write_ct_sites(sites, [AFFINE] * 3, **policy)
    for seed in range(12):
        Path("pictures", "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(scan(seed)[0][..., 0].astype(np.uint8))
        picture.save(f"pictures/{'ab'[seed % 2]}/{seed}.png")
    shutil.rmtree("b")
    sites.point("b", Path("pictures"), {}, **policy)
    with pytest.raises(fl_sim.InputError, match="trained on volumes, and the data has single"):
        fl_sim.evaluate(ct_model, **ON_SITES, epsilon=1)
    assert not any(SiteState(Path(site)).read_ledger().runs for site in NODES)
