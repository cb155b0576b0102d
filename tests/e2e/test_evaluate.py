"""`fl-sim evaluate`, `positive`, `subgroups` and recalibration, on this machine's images."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from clinic import RUN, export, rows_where, write_clinic
from PIL import Image
from samples import broken_links, command, flags, page_text, read_csv
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import fl_sim
from fl_sim.data.selections import load_selections
from fl_sim.utils.errors import InputError

REPORTED = {"positive": "2,3,4", "subgroups": "sex,age:50:70", "prevalence": "5%"}


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture(scope="module")
def year(pretrained, tmp_path_factory):
    """A folder with a manifest, a run on it and that run's model. Patients over 70 are hard."""
    folder = tmp_path_factory.mktemp("year")
    data = write_clinic(folder / "all.csv", range(600), hard_from=70)
    settings = pretrained | RUN | REPORTED | {"test_fraction": 0.5, "report": False}
    fl_sim.run(**settings, data=data, out=folder / "run")
    assert command("report", folder / "run")[0] == 0
    export(folder / "run", folder / "model")
    return folder


@pytest.fixture(scope="module", autouse=True)
def blank_plots():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
        yield


def leaves(numbers, path=()):
    if isinstance(numbers, dict | list):
        pairs = numbers.items() if isinstance(numbers, dict) else enumerate(numbers)
        return {
            key: leaf for name, one in pairs for key, leaf in leaves(one, (*path, name)).items()
        }
    return {path: numbers}


def test_it_leaves_out_the_training_patients_and_repeats_the_runs_figures(year):
    numbers = fl_sim.evaluate(year / "model", data=year / "all.csv", out="out", **REPORTED)
    assert numbers["checked"] and numbers["left_out"] == {"images": 600, "patients": 300}
    of_run = read(year / "run/evaluation.json")
    assert leaves({key: numbers[key] for key in of_run}) == pytest.approx(leaves(of_run), abs=1e-4)
    assert "600 more images of 300 patients are left out" in page_text("out/report.html")
    assert numbers == read("out/evaluation.json") and not broken_links("out/report.html")


def test_a_runs_new_scores_are_scikit_learns_and_its_report_leads_with_them(year):
    numbers, rows = read(year / "run/evaluation.json"), read_csv(year / "run/predictions.csv")
    ages = {row["path"]: int(row["age"]) for row in read_csv(year / "all.csv")}
    grades, called = (np.array([int(row[key]) for row in rows]) for key in ("label", "predicted"))
    summed = np.array([sum(float(row[f"probability of {n}"]) for n in "234") for row in rows])
    is_ill, is_old = grades >= 2, np.array([ages[row["path"]] >= 70 for row in rows])
    sensitivity, specificity = (summed[is_ill] > 0.5).mean(), (summed[~is_ill] <= 0.5).mean()
    positive, old = numbers["positive"], numbers["subgroups"]["age"]["70 and over"]
    ours = [
        *(positive[key][0] for key in ("sensitivity", "specificity", "auc")),
        positive["at_prevalence"]["ppv"][0],
        numbers["overall"]["kappa"][0],
        old["accuracy"][0],
        old["positive"]["auc"][0],
    ]
    theirs = [
        *(sensitivity, specificity, metrics.roc_auc_score(is_ill, summed)),
        0.05 * sensitivity / (0.05 * sensitivity + 0.95 * (1 - specificity)),
        metrics.cohen_kappa_score(grades, called, weights="quadratic"),
        (grades == called)[is_old].mean(),
        metrics.roc_auc_score(is_ill[is_old], summed[is_old]),
    ]
    assert ours == pytest.approx(100 * np.array(theirs), abs=0.01)
    assert (old["images"], numbers["by_patient"]["images"]) == (is_old.sum(), 300)
    text = page_text(year / "run/report.html")
    assert text.index("On 600 images, with 2, 3 or 4 as positive") < text.index("mean client acc")
    assert "The cohort" in text


def test_the_harder_subgroup_is_named_and_the_other_column_is_not(year):
    (warning,) = [one for one in read(year / "run/summary.json")["warnings"] if "clearly" in one]
    assert "where age is '70 and over'" in warning
    assert warning in read(year / "model/model.json")["warnings"]


def test_a_finished_run_takes_other_report_settings_and_trains_nothing(year):
    shutil.copytree(year / "run", "run")
    words = ["run/config.toml", "--out", "run", "--positive", "4", "--subgroups", "client"]
    assert command("run", *words)[0] == 0
    assert command("report", "run")[0] == 0
    numbers = read("run/evaluation.json")
    assert (numbers["positive"]["classes"], list(numbers["subgroups"])) == (["4"], ["client"])
    assert not any("age is" in text for text in read("run/summary.json")["warnings"])
    assert Path("run/metrics.jsonl").read_text() == (year / "run/metrics.jsonl").read_text()


def test_without_its_run_it_says_that_it_could_not_check_and_an_export_names_nobody(
    year, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("elsewhere").absolute()))
    shutil.copytree(year / "model", "model")
    numbers = fl_sim.evaluate("model", data=year / "all.csv", report=False)
    assert not numbers["checked"] and numbers["overall"]["images"] == 1200
    assert "could not check whether model was trained on" in numbers["warnings"][0]
    given = fl_sim.evaluate(
        fl_sim.load("model"), data=year / "all.csv", run=year / "run", report=False
    )
    assert given["checked"] and given["overall"]["images"] == 600
    texts = "".join(Path("model", name).read_text() for name in ("model.json", "model-card.md"))
    assert sorted(file.name for file in Path("model").iterdir()) == [
        *("model-card.md", "model.json", "model.safetensors")
    ]
    assert "eyes/" not in texts and "p123" not in texts and str(year) not in texts
    with pytest.raises(InputError, match="holds none of the runs"):
        fl_sim.evaluate("model", data=year / "all.csv", run=year)


def test_a_training_patient_is_known_by_id_or_by_image_after_the_data_has_moved(year):
    tested = {row["group"] for row in read_csv(year / "run/predictions.csv")}
    first, second = [f"p{n}" for n in range(600) if f"p{n}" not in tested][:2]
    data = write_clinic("new.csv", range(1000, 1040))
    shutil.copy(year / f"eyes/{second[1:]}l.png", "eyes/renamed.png")
    Image.new("RGB", (8, 8), "red").save("eyes/visit.png")
    Image.new("RGB", (8, 8), "blue").save("eyes/other.png")
    with data.open("a") as file:
        file.write(f"eyes/visit.png,0,a,{first.upper()},F,50\n")
        file.write("eyes/renamed.png,0,a,q1,F,50\neyes/other.png,0,a,q1,F,50\n")
    numbers = fl_sim.evaluate(year / "model", data=data, report=False)
    assert numbers["left_out"] == {"images": 3, "patients": 2}
    only_seen = rows_where(data, "seen.csv", lambda row: row["group"] == "q1")
    with pytest.raises(InputError, match="all 2 images are of patients who trained"):
        fl_sim.evaluate(year / "model", data=only_seen)


def test_a_threshold_for_several_classes_holds_in_predict_on_the_card_and_in_evaluate(year):
    export(year / "run", "model", "--sensitivity", 95)
    model, card = fl_sim.load("model"), read("model/model.json")
    assert (card["format"], model.positive_classes) == (3, ["2", "3", "4"])
    assert card["operating_point"]["validation"]["sensitivity"][0] >= 95
    tested = read_csv(year / "run/predictions.csv")
    Path("p.csv").write_text(command("predict", "model", *(year / r["path"] for r in tested))[1])
    called = np.array([row["positive"] == "yes" for row in read_csv("p.csv")])
    assert (called == [row["label"] in "234" for row in read_csv("p.csv")]).all()
    is_ill = np.array([row["label"] in "234" for row in tested])
    expected = [100 * called[is_ill].mean(), 100 * (~called[~is_ill]).mean()]
    numbers = fl_sim.evaluate("model", data=year / "all.csv", report=False)
    for scores in (numbers["positive"], card["facts"]["positive"]):
        assert [scores["sensitivity"][0], scores["specificity"][0]] == pytest.approx(expected)
    assert expected[0] > read(year / "run/evaluation.json")["positive"]["sensitivity"][0]


def test_two_models_are_compared_on_the_patients_that_neither_has_seen(year, pretrained):
    settings = pretrained | {"method": "linear-probe", "lr": 1e-6, "rounds": 1, "seed": 1}
    settings |= {"partition": "manifest"}
    fl_sim.run(**settings, data=year / "all.csv", test_fraction=0.5, out="weak-run")
    export("weak-run", "weak")
    words = [year / "model", "weak", "--data", year / "all.csv", "--out", "out"]
    status, printed, _ = command("evaluate", *words)
    numbers = read("out/evaluation.json")
    tested = [
        {path for site in "ab" for path in paths_tested(run, site)}
        for run in (year / "run", Path("weak-run"))
    ]
    assert {row["path"] for row in read_csv("out/predictions.csv")} == tested[0] & tested[1]
    value, low, _ = numbers["difference"]["accuracy"]
    assert value == pytest.approx(
        numbers["overall"]["accuracy"][0] - numbers["other"]["overall"]["accuracy"][0]
    )
    assert status == 0 and low > 0 and "model is better than weak" in printed
    assert "paired bootstrap" in page_text("out/report.html")


def paths_tested(run, site):
    images = load_selections(run / "split.safetensors")[site]["test"]
    return map(images.cache.describe, images.indices)


def test_classes_in_another_order_give_the_same_scores(year):
    plain = fl_sim.evaluate(year / "model", data=year / "all.csv", report=False)
    turned = fl_sim.evaluate(
        year / "model", data=year / "all.csv", classes="4,3,2,1,0", report=False
    )
    for key in ("accuracy", "auc", "kappa"):
        assert turned["overall"][key] == pytest.approx(plain["overall"][key])
    assert turned["positive"]["auc"] == pytest.approx(plain["positive"]["auc"])


def test_a_hospital_where_the_model_is_useless_is_told_so(year):
    data = write_clinic("fifth.csv", range(2000, 2200), sites="e", hard_from=0)
    warnings = " ".join(fl_sim.evaluate(year / "model", data=data, report=False)["warnings"])
    assert "clearly worse here than on the model's card" in warnings


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give the labelled images"),
        (["--data", "digits"], "has the class '5', which the model lacks"),
        (["--data", "digits", "--lr", "1"], "unknown setting '--lr'"),
        (["--data", "digits", "--positive", "7"], "no class '7'"),
        (["--data", "digits", "--out", "taken"], "is not an evaluation's folder"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(year, words, message):
    Path("taken").mkdir()
    shutil.copy(year / "run/evaluation.json", "taken")
    status, _, logged = command("evaluate", year / "model", *words)
    assert status == 2 and message in logged and not Path("runs").exists()


def test_multi_label_models_are_evaluated_too(multi):
    fl_sim.run(**multi, method="fedavg")
    assert command("report", "run")[0] == 0
    model = fl_sim.load(export("run", "model"))
    given = {"data": multi["data"], "positive": model.classes[0], "subgroups": "domain"}
    numbers = fl_sim.evaluate("model", **given)
    assert numbers["overall"]["auc"][0] == pytest.approx(
        read("run/evaluation.json")["overall"]["auc"][0]
    )
    of_label = numbers["overall"]["per_class"][model.classes[0]]
    assert (
        numbers["positive"]["auc"] == of_label["auc"] and len(numbers["subgroups"]["domain"]) == 3
    )


def test_recalibration_is_platts_on_validation_images_and_the_card_says_what_it_costs(pretrained):
    data = write_clinic("all.csv", range(500), grades=2)
    settings = pretrained | RUN | {"epsilon": 8, "val_fraction": 0.3}
    assert command("run", *flags(settings), "--data", data, "--out", "run")[0] == 0
    before, after = export("run", "before"), export("run", "after", "--recalibrate")
    images = [load_selections(Path("run/split.safetensors"))[site]["val"] for site in "ab"]
    paths = [images[0].cache.describe(index) for part in images for index in part.indices]
    labels = np.concatenate([part.labels("01") for part in images])

    def margins(folder):
        model = fl_sim.load(folder)
        logits = model(torch.stack([model.preprocess(path) for path in paths])).detach().numpy()
        return logits[:, 1:] - logits[:, :1]

    standardized = margins(before) / margins(before).std()
    platt = LogisticRegression(C=1e6).fit(standardized, labels).predict_proba(standardized)[:, 1]
    assert 1 / (1 + np.exp(-margins(after)[:, 0])) == pytest.approx(platt, abs=0.01)
    numbers = [fl_sim.evaluate(one, data=data, report=False)["overall"] for one in (before, after)]
    errors = read("after/model.json")["facts"]["recalibration"]["test_errors"]
    assert errors == pytest.approx([one["calibration_error"] for one in numbers], abs=0.01)
    sentence = "outside the guarantee for the validation patients"
    assert [sentence in Path(one, "model-card.md").read_text() for one in (before, after)] == [
        False,
        True,
    ]


def test_numbers_that_may_count_from_one_are_refused_and_others_are_named(pretrained):
    names = "none,mild,moderate,severe,worst"
    data = write_clinic("all.csv", range(60))
    fl_sim.run(**pretrained | RUN, data=data, classes=names, out="run")
    new = write_clinic("new.csv", range(100, 140))
    words = ["evaluate", export("run", "model"), "--report", "false", "--subgroups", "sex,age:50"]
    status, _, logged = command(*words, "--data", new)
    assert status == 0 and "0 as none, 1 as mild" in logged and "ignored" not in logged
    without_zero = rows_where(new, "some.csv", lambda row: row["label"] != "0")
    status, _, logged = command(*words, "--data", without_zero)
    assert status == 2 and "may count from 1" in logged
    status, _, logged = command(*words, "--data", without_zero, "--classes", names)
    assert status == 0 and "no image is of none" in logged


@pytest.mark.parametrize("code", ["-1", "999"])
def test_an_age_that_is_a_code_for_missing_joins_no_band(year, code):
    data = write_clinic("new.csv", range(1000, 1020))
    data.write_text(data.read_text().rstrip().rpartition(",")[0] + f",{code}\n")
    with pytest.raises(fl_sim.InputError, match=f"'age' has the value {code}.*leave those cells"):
        fl_sim.evaluate(year / "model", data=data, subgroups="age:50:70")


def test_a_card_at_a_threshold_says_that_the_runs_gaps_were_without_it(pretrained):
    data = write_clinic("all.csv", range(400), hard_from=60, grades=2)
    summary = fl_sim.run(**pretrained | RUN, data=data, positive=1, subgroups="age:60", out="run")
    (gap,) = (text for text in summary["warnings"] if "clearly worse where age" in text)
    card = read(Path(export("run", "model", "--sensitivity", 90), "model.json"))
    assert f"without its threshold, {gap}" in card["warnings"] and gap not in card["warnings"]
