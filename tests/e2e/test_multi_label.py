"""Several findings in an image, from the label file to the export, against scikit-learn."""

import csv
import io
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from multi_label_scans import joined
from safetensors.numpy import load_file
from samples import command, outcome, prepare
from scipy.special import expit
from sklearn import metrics

import fl_sim
from fl_sim.io.files import write_json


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
@pytest.mark.plots
@pytest.mark.long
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


@pytest.mark.long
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
