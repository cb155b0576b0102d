"""A task that the package lacks, regression, is added here in one class and used end to end."""

import csv
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import TINY, command, flags, read_csv

import fl_sim
from fl_sim.cli import main
from fl_sim.metrics.metric import LOSS, MeanMetric
from fl_sim.tasks.registry import TASKS
from fl_sim.tasks.task import Task

MAE = MeanMetric(
    "mae",
    "mean absolute error",
    unit="cm",
    higher_is_better=False,
    per_example=lambda outputs, targets: np.abs(outputs - targets)[:, 0],
)


class Regression(Task):
    name = "regression"
    metrics = (MAE, LOSS)

    def output_names(self, images, settings):
        return ("size",)

    def targets(self, images, classes):
        sizes = np.array(images.cache.classes, np.float32)
        return sizes[images.cache.labels[images.indices], None]

    def loss(self, logits, targets, weights):
        return (logits - targets).square().mean()


@pytest.fixture
def sizes(monkeypatch):
    """Each image's file, and its target, which its brightness shows."""
    monkeypatch.setitem(TASKS, "regression", Regression())
    rng = np.random.default_rng(0)
    sizes = {f"{number}.png": round(rng.uniform(-2, 2), 3) for number in range(120)}
    for name, size in sizes.items():
        pixels = rng.normal(128 + 50 * size, 5, (8, 8))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(name)
    rows = "".join(f"{name},{size}\n" for name, size in sizes.items())
    Path("sizes.csv").write_text(f"path,label\n{rows}")
    return sizes


SETTINGS = TINY | {"task": "regression", "data": "sizes.csv", "partition": "iid", "clients": 3}


@pytest.mark.report
@pytest.mark.plots
def test_it_trains_reports_exports_and_predicts(sizes, capsys):
    summary = fl_sim.run(
        **SETTINGS | {"method": "fedavg", "rounds": 12, "lr": 0.01, "out": "run"},
        val_fraction=0.2,
        patience=12,
    )
    cases = list(csv.DictReader(Path("run/predictions.csv").read_text().splitlines()))
    errors = [abs(float(case["predicted size"]) - sizes[case["path"]]) for case in cases]
    guessing = np.mean([abs(sizes[case["path"]]) for case in cases])
    assert summary["overall"]["mae"] == pytest.approx(np.mean(errors), abs=1e-5)
    assert summary["overall"]["mae"] < guessing / 2
    assert summary["mae_worst"] == max(client["mae"] for client in summary["clients"].values())

    records = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert summary["reported_round"] == min(records, key=lambda one: one["val_mae"])["round"]

    value, low, high = json.loads(Path("run/evaluation.json").read_text())["overall"]["scores"][
        "mae"
    ]
    margin = 1.96 * np.std(errors, ddof=1) / np.sqrt(len(errors))
    assert (low, high) == pytest.approx((value - margin, value + margin), abs=1e-4)

    assert main(["export", "run", "--out", "model"]) == 0
    for file in ("run/report.html", "model/model-card.md"):
        assert f"{np.mean(errors):.4g} cm" in Path(file).read_text()
    for file in ("run/report.html", "run/summary.json", "run/metrics.jsonl", "model/model-card.md"):
        assert "accuracy" not in Path(file).read_text().lower()

    capsys.readouterr()
    assert main(["predict", "model", *(case["path"] for case in cases)]) == 0
    printed = [float(row["size"]) for row in csv.DictReader(io.StringIO(capsys.readouterr().out))]
    assert printed == pytest.approx([float(case["predicted size"]) for case in cases], abs=1e-4)


@pytest.mark.long
def test_a_sweep_tabulates_and_plots_its_metric_and_knows_that_lower_is_better(sizes, monkeypatch):
    Path("grid.toml").write_text(
        'grid = { method = ["fedavg", "local"], seed = [0, 1] }\nsearch.lr = [1e-7, 0.01]'
    )
    given = {key: value for key, value in SETTINGS.items() if key != "lr"} | {"rounds": 4}
    status, _, errors = command("sweep", "grid.toml", *flags(given), "--out", "sweep")
    assert status == 0, errors

    def client_errors(method):
        """Return the errors at the higher learning rate, shaped (seeds, clients)."""
        files = sorted(Path("sweep/cells").glob(f"{method}-lr-0.01-*/summary.json"))
        by_seed = [json.loads(file.read_text())["clients"].values() for file in files]
        return np.array([[client["mae"] for client in clients] for clients in by_seed])

    fedavg, local = client_errors("fedavg"), client_errors("local")
    rows = {row["method"]: row for row in read_csv("sweep/table.csv")}
    assert [row["chosen"] for row in rows.values()] == ["lr=0.01", "lr=0.01"]
    assert float(rows["local"]["mae_mean"]) == pytest.approx(local.mean())
    assert float(rows["local"]["worst_tenth"]) == pytest.approx(local.max(axis=1).mean())
    assert float(rows["local"]["gain_over_baseline"]) == pytest.approx((fedavg - local).mean())
    beat_local = float(rows["fedavg"]["beat_local_percent"])
    assert beat_local == pytest.approx(100 * (fedavg < local).mean())

    table = Path("sweep/table.md").read_text()
    assert "## Mean absolute error, cm" in table and f"| {local.mean():.4g} |" in table
    assert "Each score minus that of fedavg" in table
    assert Path("sweep/plots/mean-absolute-error-over-rounds.svg").exists()
    for name in ("table.md", "table.csv", "clients.csv", "report.html"):
        assert not re.search("accuracy|auc", Path("sweep", name).read_text(), re.IGNORECASE)


def test_a_sweep_refuses_tasks_whose_metrics_differ(sizes):
    Path("grid.toml").write_text('grid.task = ["regression", "single-label"]')
    given = {key: value for key, value in SETTINGS.items() if key != "task"}
    status, _, errors = command("sweep", "grid.toml", *flags(given), "--out", "sweep")
    assert (status, "have different metrics" in errors) == (2, True)


def test_compare_refuses_it_and_points_to_a_sweep(sizes):
    with pytest.raises(fl_sim.InputError, match=r"regression is not classification.*fl-sim sweep"):
        fl_sim.compare(**SETTINGS, out="comparison")
    assert not Path("comparison").exists()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"method": "closed-form"}, "the task regression has no closed-form head"),
        ({"select_by": "auc"}, "no metric of the task regression"),
        ({"task": "regresion"}, "unknown task 'regresion'. Did you mean 'regression'"),
    ],
)
def test_what_it_cannot_do_is_refused(sizes, given, cause):
    with pytest.raises(fl_sim.InputError, match=cause):
        fl_sim.run(**SETTINGS | given, out="run")
