"""A model card describes the model that is in its folder."""

import csv
import datetime
import io
import json
from pathlib import Path

import numpy as np
import pytest
from samples import A2XP_ARGS, TINY, command, read_csv, write_classes, write_picture
from sklearn import metrics

import fl_sim

SERVER_MIXES = {"method": "a2xp", "method_args": A2XP_ARGS, "server_data": 0.3}
RANDOM_PROMPTS = {"method": "a2xp", "method_args": A2XP_ARGS | {"prompts": "random"}}
THRESHOLD = ["--sensitivity", 90, "--positive", "ill"]


def write_scans(multi_label):
    rng, rows = np.random.default_rng(0), ["path,label,domain"]
    for number in range(180):
        label, site = number % 2, "abc"[number // 2 % 3]
        # A fifth look like the other class, so that every figure lies between its extremes.
        write_picture(f"scans/{number}.png", label if rng.random() < 0.8 else 1 - label)
        name = ("ill", "well")[label] + "|old" * (multi_label and number % 5 == 0)
        rows.append(f"{number}.png,{name},{site}")
    Path("scans/all.csv").write_text("\n".join(rows))
    return "scans/all.csv"


def card_of(folder):
    return json.loads(Path(folder, "model.json").read_text())


def assert_predict_gives_the_card(folder, rows):
    """Work out each figure from `fl-sim predict` on the files of these rows of predictions.csv."""
    about, files = card_of(folder), [Path("scans", row["path"]) for row in rows]
    _, output, _ = command("predict", folder, *files, "--probabilities")
    answers, scores = list(csv.DictReader(io.StringIO(output))), about["facts"]["scores"]
    classes, text = about["classes"], Path(folder, "model-card.md").read_text()
    true, called = (
        np.array([[name in row["label"].split("|") for name in classes] for row in table])
        for table in (rows, answers)
    )
    chances = np.array([[float(one[f"probability of {c}"]) for c in classes] for one in answers])
    figures = []
    for at, name in enumerate(classes):
        own, is_true, is_called = scores["per_class"][name], true[:, at], called[:, at]
        figures += [
            (own["sensitivity"], is_called[is_true]),
            (own["specificity"], ~is_called[~is_true]),
            (own["ppv"], is_true[is_called]),
            (own["npv"], ~is_true[~is_called]),
        ]
        area = 100 * metrics.roc_auc_score(is_true, chances[:, at])
        # `predict` rounds, which makes ties, and so do a real site's histograms.
        assert own["auc"][0] == pytest.approx(area, abs=2 if scores["from_sums"] else 0.5)
    figures.append((scores["accuracy"], (true == called).ravel()))
    recalls = [hits.mean() for _, hits in figures[:-1][0::4] + figures[:-1][1::4]]
    figures.append((scores["balanced_accuracy"], np.array(recalls)))
    for stated, hits in figures:
        assert (stated and stated[0]) == (pytest.approx(100 * hits.mean()) if len(hits) else None)
        assert not stated or f"{stated[0]:.1f} (" in text
    stated = chances.ravel() if scores["multi_label"] else chances[:, 1]
    held = true.ravel() if scores["multi_label"] else true[:, 1]
    tenth = np.searchsorted(np.linspace(0, 1, 11)[1:-1], stated)
    gap = np.abs(np.bincount(tenth, stated - held)).sum() / len(held)
    assert scores["calibration_error"] == pytest.approx(100 * gap, abs=0.01)
    assert scores["images"] == len(rows)


@pytest.mark.report
@pytest.mark.parametrize(
    ("given", "words", "tested"),
    [
        ({"method": "fedavg"}, THRESHOLD, "abc"),
        ({"method": "fedperfix"}, ["--client", "b", *THRESHOLD], "b"),
        ({"method": "fedbabu"}, THRESHOLD, "abc"),
        ({"method": "closed-form", "target": "c"}, THRESHOLD, "c"),
        ({"method": "fedavg", "task": "multi-label", "target": "c"}, [], "c"),
        ({"method": "apfl", "task": "multi-label"}, ["--client", "a"], "a"),
        (RANDOM_PROMPTS, [], "abc"),
        (SERVER_MIXES, [], "abc"),
        (SERVER_MIXES | {"target": "c"}, THRESHOLD, "c"),
    ],
)
@pytest.mark.long
def test_predict_on_the_test_files_gives_each_figure_of_the_card(given, words, tested, monkeypatch):
    data = write_scans(given.get("task") == "multi-label")
    fl_sim.run(**TINY, **given, data=data, partition="domain", val_fraction=0.2, out="run")
    assert command("export", "run", "--out", "model", *words)[0] == 0
    rows = [row for row in read_csv("run/predictions.csv") if row["client"] in tested]
    assert_predict_gives_the_card("model", rows)
    if target := given.get("target"):
        assert json.loads(Path("run/evaluation.json").read_text())["target"]["images"] == 60
        assert f"{target}, an unseen domain" in Path("model/model-card.md").read_text()


@pytest.fixture
def two_class_sites(sites):
    write_scans(False)
    header, *rows = Path("scans/all.csv").read_text().splitlines()
    for site in "abc":
        own = [row for row in rows if row.endswith(site)]
        Path(f"scans/{site}.csv").write_text("\n".join([header, *own]))
        sites.point(site, Path(f"scans/{site}.csv"))
    return sites


def test_the_cards_of_real_sites_and_of_their_server_go_by_the_threshold(two_class_sites):
    two_class_sites.train(method="fedavg", val_fraction=0.2)
    rows = {}
    for site in "abc":
        command("report", site)
        rows[site] = read_csv(next(Path(site).glob("runs/*/predictions.csv")))
    assert command("export", "a", "--out", "own", *THRESHOLD)[0] == 0
    assert_predict_gives_the_card("own", rows["a"])
    assert command("export", "run", "--out", "shared", *THRESHOLD)[0] == 0
    assert_predict_gives_the_card("shared", [row for own in rows.values() for row in own])


def test_the_servers_report_has_each_sites_operating_point(two_class_sites):
    two_class_sites.train(method="fedrep", val_fraction=0.2)
    command("report", "run")
    command("export", "b", "--out", "own", *THRESHOLD)
    sensitivity = card_of("own")["operating_point"]["test"]["sensitivity"][0]
    page = Path("run/report.html").read_text()
    (row,) = [one for one in page.split("<tr>") if ">ill<" in one and ">b<" in one]
    assert f">{sensitivity:.1f} (" in row


def test_a_sites_export_has_the_runs_warnings_and_says_when_it_was_made(sites):
    summary = sites.train(method="linear-probe")
    command("export", "a", "--out", "model")
    warnings, card = fl_sim.load("model").warnings, Path("model/model-card.md").read_text()
    assert "weights are random" in summary["warnings"][0]
    assert all(any(text in one for one in warnings) for text in summary["warnings"])
    assert f"{datetime.date.today()}, by fl-sim {fl_sim.__version__}" in card


def test_a_site_with_one_class_gets_no_perfect_score(sites):
    sites.point("a", write_classes(Path("only"), classes=["bar"], each=16, seed=9))
    summary = sites.train(method="local")
    assert any("training images of a are all of one class" in one for one in summary["warnings"])
    command("export", "a", "--out", "model")
    assert card_of("model")["facts"]["scores"]["accuracy"] is None
    assert "all the test images are of the class 'bar'" in fl_sim.load("model").warnings[-1]


def test_predict_prints_no_control_character(tiny):
    fl_sim.run(**tiny, method="fedavg")
    command("export", "run", "--out", "model")
    write_picture("new/\x1b[2Jscan.png")
    output = command("predict", "model", "new")[1]
    assert "\x1b" not in output and r"\x1b[2Jscan.png" in output


def test_onboarding_calls_no_model_worse_for_two_images_of_72(tiny, domains, monkeypatch):
    fl_sim.run(**tiny | {"data": domains, "method": "fedavg", "rounds": 1})
    write_classes(Path("new/train"), seed=50)
    write_classes(Path("new/test"), seed=51, each=24)
    labels, mistakes = np.repeat([0, 1, 2], 24), iter([4, 6])

    def logits(*_):
        return np.eye(3, dtype="f4")[(labels + (np.arange(72) < next(mistakes))) % 3]

    monkeypatch.setattr("fl_sim.training.model_runner.ModelRunner._logits", logits)
    _, output, errors = command("onboard", "run", "--data", "new", "--out", "model", "--rounds", 1)
    assert "94.4% before, 91.7% after" in output and "worse" not in errors
