"""What a comparison, a sweep or a choice of round concludes, where the data could mislead it."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import TINY, command, flags, page_text, write_patients

import fl_sim
from fl_sim.metrics.accuracy import ACCURACY
from fl_sim.metrics.auc import AUC
from fl_sim.tasks.single_label import SingleLabel


@pytest.fixture
def heads_only(monkeypatch):
    """The closed-form candidates are enough, and take the least time."""
    monkeypatch.setattr("fl_sim.studies.compare.candidates._TRAINED", {(True, True): []})


def write_noise(images, place):
    """Write noise with random labels. `place` gives the client and split of each copy of one."""
    rng, rows = np.random.default_rng(0), ["path,label,client,split"]
    Path("noise").mkdir()
    for number in range(images):
        picture = Image.fromarray(np.repeat(rng.integers(0, 255, (2, 8, 3), np.uint8), 4, axis=0))
        label = rng.integers(2)
        for copy, (client, split) in enumerate(place(number)):
            picture.save(f"noise/{number}-{copy}.png")
            rows.append(f"{number}-{copy}.png,{label},{client},{split}")
    Path("noise/all.csv").write_text("\n".join(rows))
    return {"data": "noise/all.csv", "columns": {"group": ""}}


@pytest.mark.report
def test_copies_of_a_test_image_narrow_no_interval(tiny):
    def accuracy(copies):
        def place(number):
            return (
                [("ab"[number % 2], "test")] * copies
                if number < 30
                else [("ab"[number % 2], "train")]
            )

        fl_sim.run(**TINY | write_noise(70, place), method="fedavg", out=f"run{copies}")
        shutil.rmtree("noise")
        return json.loads(Path(f"run{copies}/evaluation.json").read_text())["overall"]["accuracy"]

    assert accuracy(8) == pytest.approx(accuracy(1))


def test_no_verdict_rests_on_test_images_that_another_site_trains_on(pretrained, heads_only):
    def place(number):
        own, other = ("ab", "ba")[number % 2]
        return [(own, "test"), (own, "val"), (other, "train"), (other, "train")]

    numbers = fl_sim.compare(**pretrained | write_noise(24, place), out="out")
    assert not numbers["learned"] and numbers["federated_minus_alone"] is None
    assert "All 24 test images have copies" in numbers["answer"][0]


@pytest.mark.long
def test_a_comparison_goes_by_the_test_images_that_have_no_copy(pretrained, heads_only):
    data = Path(write_patients(Path("scans"), 96))
    header, *rows = data.read_text().splitlines()
    rows = [f"{row},{('train', 'val', 'test')[at // 12 % 3]}" for at, row in enumerate(rows)]
    for number, row in enumerate([row for row in rows if row.endswith("train")][:20]):
        path, label, client, *_ = row.split(",")
        shutil.copy(f"scans/{path}", f"scans/copy{number}.png")
        rows.append(f"copy{number}.png,{label},{client},copy{number},test")
    verdicts = []
    for kept in (rows, rows[:-20]):
        data.write_text("\n".join([f"{header},split", *kept]))
        verdicts.append(fl_sim.compare(**pretrained, data=data, out=f"out{len(kept)}"))
    leaked, clean = verdicts
    assert leaked["federated_minus_alone"] == pytest.approx(clean["federated_minus_alone"])
    assert leaked["answer"][-1].startswith("20 test images have copies")


def test_real_sites_count_their_leaked_images_and_intervals_widen_by_them(sites):
    from fl_sim.studies.compare import leakage

    for file in list(Path("data/a").glob("*/*.png")):
        shutil.copy(file, file.with_stem(f"{file.stem}b"))
    prepared = sites.prepare()
    assert 0 < (count := prepared.plan.leaks.count) <= 12
    assert any(f"on a ({count})" in one for one in prepared.plan.warnings)
    sent = json.loads(Path("a/sent.jsonl").read_text().splitlines()[-1])
    assert "b.png" in sent["not_sent"] and "png" not in str(sent["report"])
    images = leakage.Predictions(
        SingleLabel(), np.zeros((100, 2)), np.arange(100) // 80, *[np.arange(100)] * 2
    )
    assert leakage.max_effect(prepared.plan.leaks, images, ACCURACY) == count
    assert leakage.max_effect(prepared.plan.leaks, images, AUC) == 100 * count / 20


def test_a_site_with_one_class_is_not_told_to_train_alone(pretrained, heads_only):
    data = Path(write_patients(Path("scans"), 144, sites=("a", "b", "c")))
    rows = [row for row in data.read_text().splitlines() if ",well,c," not in row]
    data.write_text("\n".join(rows))
    numbers = fl_sim.compare(**pretrained, data=data, select_by="accuracy", out="out")
    assert not numbers["winner"].endswith("alone")
    assert numbers["federated_minus_alone_by_client"]["c"] is None
    assert "The training images of c are all of one class" in numbers["answer"][2]


def test_patience_keeps_no_unfinished_closed_form_head(pretrained, shapes):
    # On these images, the head of round one validates no worse than the finished one.
    given = pretrained | {"data": shapes, "clients": 3, "partition": "iid", "method": "closed-form"}
    plain = fl_sim.run(**given, out="plain")
    patient = fl_sim.run(**given, patience=2, out="patient")
    assert patient["reported_round"] == 2 and patient["clients"] == plain["clients"]
    assert patient["warnings"] == plain["warnings"]


def test_points_over_the_baseline_are_the_mean_of_all_the_seeds(tiny):
    Path("grid.toml").write_text('grid = { method = ["fedavg", "local"], seed = [0, 1, 2] }')
    command("sweep", "grid.toml", *flags(tiny))
    local, fedavg = (
        [json.loads(file.read_text())["overall"]["accuracy"] for file in files]
        for files in (
            Path("run/cells").glob(f"{name}*/summary.json") for name in ("local", "fedavg")
        )
    )
    table = Path("run/table.md").read_text().partition("Points over")[2]
    (gap,) = re.findall(r"\| local +\| +3 \| +(\S+) \(", table)
    assert float(gap) == pytest.approx(np.mean(local) - np.mean(fedavg), abs=0.051)


@pytest.mark.parametrize(
    ("rates", "is_flagged"), [([1e-7, 1e-6, 0.01], True), ([1e-7, 0.01, 9], False)]
)
@pytest.mark.long
def test_a_search_that_ends_at_the_edge_of_its_grid_says_so(tiny, rates, is_flagged):
    Path("grid.toml").write_text(f"grid.seed = [0]\nsearch.lr = {rates}")
    given = {key: one for key, one in tiny.items() if key != "lr"} | {
        "partition": "iid",
        "rounds": 5,
    }
    errors = command("sweep", "grid.toml", *flags(given), "--val-fraction", 0.2)[2]
    words = "the search chose lr=0.01, the greatest value at the edge of its grid"
    assert (words in errors) == (words in page_text("run/report.html")) == is_flagged
    assert ("edge" in errors) == is_flagged


def test_no_verdict_is_given_while_patients_are_in_both_training_and_test(pretrained, heads_only):
    data = Path(write_patients(Path("scans"), 48))
    data.write_text("\n".join(row.rpartition(",")[0] for row in data.read_text().splitlines()))
    withheld = fl_sim.compare(**pretrained, data=data, out="withheld", report=False)
    assert (withheld["learned"], withheld["federated_minus_alone"]) == (False, None)
    assert "seem to name patients" in withheld["answer"][0]
    given = fl_sim.compare(**pretrained, data=data, columns="group=", out="given", report=False)
    assert given["learned"] and given["federated_minus_alone"]


def test_a_search_takes_scores_that_differ_by_rounding_for_a_tie(tiny):
    Path("grid.toml").write_text("[grid]\n[search]\nmethod-args.scale = [1, 2]")
    command("sweep", "grid.toml", *flags(tiny | {"rounds": 1, "val_fraction": 0.2}))
    files = sorted(Path("run/cells").glob("*/summary.json"))
    for file, score in zip(files, (75.0, 75.00000000000001), strict=True):
        scores = {"val_score": score, "val_accuracy": score}
        file.write_text(json.dumps(json.loads(file.read_text()) | scores))
    command("report", "run")
    assert "| scale=1 | 75.0 | yes |" in re.sub(" +", " ", Path("run/table.md").read_text())
    assert "edge of its grid" not in page_text("run/report.html")


def test_a_validation_split_that_outgrows_the_training_split_is_named(tiny):
    def place(number):
        return [("ab"[number % 2], "test" if number < 70 else "train")]

    summary = fl_sim.run(**TINY | write_noise(100, place), val_fraction=0.2, out="run")
    assert any("20 images validate, and only 10 train" in text for text in summary["warnings"])


def test_a_card_at_a_threshold_says_that_the_runs_warning_was_without_it(patients):
    untrained = TINY | {"method": "fedavg", "rounds": 1, "lr": 0.3, "val_fraction": 0.2}
    summary = fl_sim.run(**untrained, data=patients, out="run")
    (warning,) = (text for text in summary["warnings"] if "for every test image" in text)
    command("export", "run", "--sensitivity", 50, "--positive", "ill", "--out", "model")
    assert (
        f"without its threshold, {warning}"
        in json.loads(Path("model/model.json").read_text())["warnings"]
    )
