"""Several findings in an image, from the label file to the export, against scikit-learn."""

import csv
import io
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file
from samples import A2XP_ARGS, PREFIX_ARGS, TINY, as_read, command, outcome, prepare, split_of
from scipy.special import expit, ndtr
from sklearn import metrics
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import fl_sim
from fl_sim.aggregation.multi_label_head import MultiLabelHead
from fl_sim.io.files import write_json
from fl_sim.methods.registry import METHODS
from fl_sim.metrics import differences
from fl_sim.metrics.auc import AUC
from fl_sim.metrics.state import Predictions, SummedState
from fl_sim.tasks.multi_label import MultiLabel

FINDINGS = ("Edema", "Mass", "Nodule")


def drawn(count, seed):
    """Each finding is a bright band in its own rows."""
    rng = np.random.default_rng(seed)
    marks = rng.random((count, 3)) < (0.5, 0.35, 0.25)
    images = rng.integers(0, 100, (count, 8, 8, 3), np.uint8)
    images[:, :6] += (140 * marks.repeat(2, axis=1)).astype(np.uint8)[..., None, None]
    return images, marks


def joined(marks, separator="|"):
    return separator.join(np.array(FINDINGS)[marks])


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """all.csv lists the sites a, b and c, and each has its own list too."""
    root, everyone = tmp_path_factory.mktemp("scans"), []
    for seed, site in enumerate("abc"):
        (root / site).mkdir()
        rows = []
        for number, (image, marks) in enumerate(zip(*drawn(80, seed), strict=True)):
            Image.fromarray(image).save(root / site / f"{number}.png")
            rows.append(
                f"{site}/{number}.png,{joined(marks) or 'No Finding'},{site},{site}{number // 2}"
            )
        everyone += rows
        for name, own in ((site, rows), ("all", everyone)):
            (root / f"{name}.csv").write_text("\n".join(["path,label,domain,group", *own]))
    return root


@pytest.fixture
def multi(scans):
    return TINY | {
        "data": scans / "all.csv",
        "task": "multi-label",
        "partition": "domain",
        "out": "run",
    }


@pytest.mark.parametrize(
    ("header", "columns", "spell"),
    [
        ("label", "", lambda marks: joined(marks, " | ") or "no finding"),
        ("label", "", lambda marks: joined(marks, ";")),
        ("label", "", lambda marks: f'"{joined(marks, ", ")}"'),
        ("label", "", lambda marks: joined(marks, " ")),
        (
            "label",
            "",
            lambda marks: f'"{joined(marks, ["|", "; ", ", ", "+"][marks[:2] @ (1, 2)])}"',
        ),
        ("label", "", lambda marks: f'"{np.array(FINDINGS)[marks].tolist()}"'),
        (",".join(FINDINGS), "label=edema..nodule", lambda marks: ",".join(map(str, marks))),
        (
            "Nodule,Mass,Edema",
            "label=Edema,Mass,Nodule",
            lambda marks: ",".join(np.where(marks, "1.0", ["", "-1.0", "0.0"])[::-1]),
        ),
    ],
)
def test_each_way_to_write_findings_gives_the_same(scans, header, columns, spell):
    marks = drawn(80, 0)[1]
    rows = [f"{number},{spell(own)}" for number, own in enumerate(marks)]
    Path("labels.csv").write_text("\n".join([f"path,{header}", *rows]))
    given = {"columns": columns, "image_root": scans / "a", "clients": 2}
    split = split_of(data="labels.csv", task="multi-label", **given)
    assert as_read(split) == {str(number): joined(own) for number, own in enumerate(marks)}


@pytest.mark.parametrize("partition", ["dirichlet", "iid", "shards"])
def test_an_npz_file_of_findings_is_dealt_whole(partition):
    images, marks = drawn(90, 0)
    np.savez("chest.npz", train_images=images, train_labels=marks.astype(np.uint8))
    given = {"task": "multi-label", "partition": partition, "clients": 3, "classes": FINDINGS}
    found = as_read(split_of(data="chest.npz", **given))
    assert found == {f"image {number}": joined(own) for number, own in enumerate(marks)}


def sklearns(labels, logits):
    called, columns = logits >= 0, list(zip(labels.T, (logits >= 0).T, strict=True))
    return {
        "accuracy": 100 * (1 - metrics.hamming_loss(labels, called)),
        "balanced_accuracy": 100 * np.mean([metrics.balanced_accuracy_score(*c) for c in columns]),
        "auc": 100 * metrics.roc_auc_score(labels, logits),
        "macro_f1": 100 * metrics.f1_score(labels, called, average="macro"),
        "loss": metrics.log_loss(labels.ravel(), expit(logits.astype(float)).ravel()),
    }


@pytest.mark.report
def test_a_run_learns_is_scored_as_by_scikit_learn_and_exports_several_labels(multi, scans):
    summary = fl_sim.run(**multi | {"method": "fedavg", "rounds": 12, "lr": 0.003})
    stored = {site: load_file(f"run/clients/{site}/predictions.safetensors") for site in "abc"}
    for site, one in stored.items():
        expected = sklearns(one["labels"], one["logits"])
        assert {key: summary["clients"][site][key] for key in expected} == pytest.approx(expected)
    labels, logits = (
        np.vstack([one[key] for one in stored.values()]) for key in ("labels", "logits")
    )
    expected, overall = sklearns(labels, logits), summary["overall"]
    reported = json.loads(Path("run/evaluation.json").read_text())["overall"]
    for key in ("accuracy", "balanced_accuracy", "auc"):
        assert [overall[key], reported[key][0]] == pytest.approx([expected[key]] * 2)
    assert overall["auc"] > 95 and not summary["warnings"]
    assert overall["confusion"] == metrics.multilabel_confusion_matrix(labels, logits >= 0).tolist()
    ppv = metrics.precision_score(labels[:, 1], logits[:, 1] >= 0)
    assert reported["per_class"]["Mass"]["ppv"][0] == pytest.approx(100 * ppv)
    assert "False positives" in Path("run/report.html").read_text()

    assert command("export", "run", "--out", "model")[0] == 0
    assert "sigmoid" in Path("model/model-card.md").read_text()
    tested = list(csv.DictReader(io.StringIO(Path("run/predictions.csv").read_text())))
    output = command("predict", "model", *(scans / row["path"] for row in tested))[1]
    predicted = [row["label"] for row in csv.DictReader(io.StringIO(output))]
    assert predicted == [row["predicted"] for row in tested]
    assert predicted == [joined(own) or "No Finding" for own in logits >= 0]
    assert {"No Finding", "Edema|Mass"} <= set(predicted)
    assert "multi-label" in command("export", "run", "--out", "x", "--sensitivity", 90)[2]
    assert (
        command("onboard", "run", "--data", scans / "a.csv", "--rounds", 1, "--out", "new")[0] == 0
    )


ARGUMENTS = {"a2xp": A2XP_ARGS, "meta-prompt": "head_rounds=1,expert_steps=2"}


@pytest.mark.parametrize(
    ("method", "arguments"),
    [*((name, ARGUMENTS.get(name, "")) for name in METHODS), ("a2xp", PREFIX_ARGS)],
)
def test_every_method_takes_it(multi, method, arguments):
    given = {"method": method, "method_args": arguments, "class_weights": "balanced"}
    summary = fl_sim.run(**multi | {"rounds": 1, "subset": 0.4}, **given)
    stored = load_file("run/clients/b/predictions.safetensors")
    loss = metrics.log_loss(stored["labels"].ravel(), expit(stored["logits"].astype(float)).ravel())
    assert summary["clients"]["b"]["loss"] == pytest.approx(loss, rel=0.01)


@dataclass(frozen=True)
class OwnLoss(fl_sim.Method):
    def train(self, model, trainer):
        trainer.fit(model)


@dataclass(frozen=True)
class Declared(OwnLoss):
    multi_label = True


def test_what_cannot_take_it_refuses_it(multi, domains):
    for given, cause in (
        ({"method": OwnLoss}, "`multi_label = True`"),
        ({"method": "closed-form", "method_args": "rule=ridge"}, "ridge"),
        ({"data": domains}, "needs a table of labels"),
        ({"data": "digits"}, "--task single-label"),
    ):
        with pytest.raises(fl_sim.InputError, match=cause):
            prepare(multi | given)
    assert prepare(multi | {"method": Declared}).plan.settings.select_by == "auc"


def test_balanced_weights_make_each_side_of_each_finding_count_alike():
    targets = np.array([[1, 0], [0, 0], [0, 0], [0, 0]], np.float32)
    weights = torch.from_numpy(MultiLabel().class_weights(targets, 2))
    loss = MultiLabel().loss(torch.ones(4, 2), torch.from_numpy(targets), weights)
    hit, miss = np.log1p(np.exp([-1, 1]))
    assert loss.item() == pytest.approx(((hit + miss) / 2 + miss) / 2)


def test_the_closed_form_head_is_scikit_learns_discriminant_for_each_finding():
    rng, marks = np.random.default_rng(0), drawn(200, 0)[1]
    features = rng.normal(size=(200, 6)) + marks @ rng.normal(size=(3, 6)) + 3
    labels = np.column_stack([marks, np.zeros(200), np.ones(200)])
    rule = MultiLabelHead(shrinkage=0.3, temperature=1, prior="federation")
    parts = [rule.statistics(features[at::2], labels[at::2], 5) for at in (0, 1)]
    sums = {key: parts[0][key] + parts[1][key] for key in parts[0]}
    head = rule.solved(sums | {"losses": np.zeros((1, 1, 1))}, "statistics")["head"]
    logits = features @ head[:, :-1].T + head[:, -1]
    for at, own in enumerate(marks.T):
        reference = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.3).fit(features, own)
        np.testing.assert_allclose(logits[:, at], reference.decision_function(features), atol=1e-3)
    assert logits[:, 3].max() < -20 and logits[:, 4].min() > 20


def test_real_sites_give_the_simulations_bits(multi, scans, sites):
    for site in "abc":
        sites.point(site, scans / f"{site}.csv")
    given = {"task": "multi-label", "method": "lora", "head_init": "closed-form"}
    real, simulated = sites.train(**given, out="real"), fl_sim.run(**multi | given)
    assert outcome("real", states=False) == outcome("run", states=False)
    assert real["overall"]["confusion"] == simulated["overall"]["confusion"]
    assert real["overall"]["auc"] == pytest.approx(simulated["overall"]["auc"], abs=0.5)
    assert command("report", "a")[0] == 0

    Path("c.csv").write_text((scans / "c.csv").read_text().replace("Mass", "Edema"))
    about = json.loads(Path("c/site.json").read_text())
    about["settings"] = {"data": str(Path("c.csv").absolute()), "image_root": str(scans)}
    write_json(Path("c/site.json"), about)
    assert "the data of c never names" in sites.train(**given, out="other")["warnings"][0]


def test_a_changed_finding_is_not_resumed(multi, scans):
    shutil.copy(scans / "all.csv", "all.csv")
    fl_sim.run(**(given := multi | {"data": "all.csv", "image_root": scans}))
    Path("all.csv").write_text(Path("all.csv").read_text().replace("No Finding", "Mass", 1))
    with pytest.raises(fl_sim.InputError, match="its data has changed"):
        fl_sim.run(**given | {"rounds": 3})


@pytest.mark.report
@pytest.mark.long
def test_a_comparison_answers_and_sees_through_shuffled_findings(multi, scans):
    given = multi | {"model": "vit_mini", "rounds": 6, "lr": 0.003}
    found = fl_sim.compare(**given)
    assert found["learned"] and "“Mass”" in found["answer"][2]
    header, *rows = (row.split(",") for row in (scans / "all.csv").read_text().splitlines())
    labels = np.random.default_rng(0).permutation([row[1] for row in rows])
    lines = [header, *([row[0], label, *row[2:]] for row, label in zip(rows, labels, strict=True))]
    Path("shuffled.csv").write_text("\n".join(map(",".join, lines)))
    shuffled = {"data": "shuffled.csv", "image_root": scans, "rounds": 1, "out": "shuffled"}
    assert not fl_sim.compare(**given | shuffled)["learned"]


def test_intervals_cover_the_truth_when_findings_and_a_patients_images_go_together():
    rng, task = np.random.default_rng(0), MultiLabel()
    truths = {"accuracy": ndtr(0.75), "balanced_accuracy": ndtr(0.75), "auc": ndtr(1.5 / 2**0.5)}
    exact, summed, gaps = [], [], []
    for _ in range(300):
        patients = np.arange(80).repeat(rng.integers(1, 4, 80))

        def alike(patients=patients):
            return (
                rng.normal(size=(80, 1))[patients] + rng.normal(size=(len(patients), 3))
            ) / 2**0.5

        labels = (alike() > 0.4).astype(np.float32)
        one, other = (
            Predictions(task, (2 * labels - 1) * (0.75 + alike()), labels, patients, patients)
            for _ in "ab"
        )
        sums = SummedState(task, task.tables(one))
        for covered, metric_state in ((exact, one), (summed, sums)):
            found = {
                metric.name: metric.estimate(metric_state)
                for metric in task.reported_metrics
                if metric.name in truths
            }
            covered.append([found[k].low <= 100 * truths[k] <= found[k].high for k in truths])
        gap = differences.difference(AUC, [one], [other])
        gaps.append(gap.low <= 0 <= gap.high)
    shares = [*np.mean(exact, axis=0), np.mean(gaps)]
    assert all(0.92 <= share <= 0.98 for share in shares), shares
    assert np.mean(summed, axis=0).min() >= 0.92
