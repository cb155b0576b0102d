"""`--redo`, `fl_sim.sweep`, and the table that a paper prints."""

import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from research import Counting
from samples import TINY, command, flags, prepare, read_csv
from scipy.stats import ttest_rel

import fl_sim
from fl_sim.reports.costs import count_flops
from fl_sim.studies.sweep.main_table import holm, paired_p_value

pytestmark = pytest.mark.long

THREE_METHODS = """
from dataclasses import dataclass
import fl_sim

@dataclass(frozen=True)
class One(fl_sim.Method):
    def train(self, model, trainer):
        trainer.fit(model, steps=1)

@dataclass(frozen=True)
class Two(fl_sim.Method):
    def train(self, model, trainer):
        {}
"""


@pytest.fixture
def edit(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(line):
        Path("three.py").write_text(THREE_METHODS.format(line))
        importlib.invalidate_caches()
        sys.modules.pop("three", None)

    yield write
    sys.modules.pop("three", None)


def test_redo_runs_only_the_edited_method_and_keeps_its_results_until_then(tiny, edit):
    Path("grid.toml").write_text('grid.method = ["fedavg", "three:One", "three:Two"]')
    words = ["sweep", "grid.toml", *flags(tiny | {"report": False})]
    edit("trainer.log('version', 1); trainer.fit(model)")
    assert command(*words)[0] == 0
    before = read_csv("run/table.csv")

    edit("raise KeyError('a slip')")
    status, _, logged = command(*words)
    assert status == 2 and "add --redo" in logged
    status, _, logged = command(*words, "--redo")
    assert status == 1 and "keep its earlier results" in logged
    assert [row["accuracy_mean"] for row in read_csv("run/table.csv")] == [
        row["accuracy_mean"] for row in before
    ]
    statuses = [row["status"] for row in read_csv("run/table.csv")]
    assert statuses == ["completed", "completed", "outdated (1 of 1 cells)"]
    assert "| three:Two | outdated |" in Path("run/table.md").read_text()

    edit("trainer.log('version', 1); trainer.fit(model)")
    assert command(*words)[0] == 0 and read_csv("run/table.csv") == before

    edit("trainer.log('version', 2); trainer.fit(model)")
    status, _, logged = command(*words, "--redo")
    assert status == 0 and re.findall(r"cell \d/3: (\S+),", logged) == ["three:Two"]
    after = read_csv("run/table.csv")
    assert after[:2] == before[:2] and float(after[2]["train/version"]) == 2
    assert len(list(Path("run/cells").iterdir())) == 3
    assert "cell " not in command(*words)[2]


def test_a_redo_that_stops_halfway_does_not_pass_for_finished(tiny, edit):
    def interrupt(record):
        if record["seed"] == 1:
            raise KeyboardInterrupt

    given = tiny | {"grid": {"method": ["three:Two"], "seed": [0, 1, 2]}, "report": False}
    edit("trainer.fit(model)")
    fl_sim.sweep(**given)
    edit("trainer.fit(model); trainer.fit(model)")
    with pytest.raises(KeyboardInterrupt):
        fl_sim.sweep(**given, redo=True, on_round=interrupt)
    assert command("report", "run")[0] == 0
    assert read_csv("run/table.csv")[0]["status"] == "outdated (2 of 3 cells)"
    page = Path("run/report.html").read_text()
    assert "1 of 3 cells completed" in page and "from before an edit" in page


@pytest.fixture(scope="module")
def swept(shapes, tmp_path_factory):
    out, seen = tmp_path_factory.mktemp("swept") / "out", []
    rows = fl_sim.sweep(
        grid={"method": ["fedavg", "local", Counting], "alpha": (0.1, 100), "seed": range(3)},
        on_round=seen.append,
        **TINY | {"data": shapes, "clients": 3, "rounds": 1, "report": False, "out": out},
    )
    return out, rows, seen


def test_a_sweep_from_python_returns_the_tables_rows_and_reports_each_round(swept):
    out, rows, seen = swept
    stored = read_csv(out / "table.csv")
    assert [list(row) for row in rows] == [list(row) for row in stored]
    assert [row["accuracy_mean"] for row in rows] == [float(row["accuracy_mean"]) for row in stored]
    assert rows[4]["eval/accuracy"] == pytest.approx(rows[0]["accuracy_mean"])
    assert rows[4]["training_flops"] == rows[0]["training_flops"] > 0
    assert len({one["cell"] for one in seen}) == len(seen) == 18


def test_the_main_table_has_methods_down_settings_across_and_the_best_in_bold(swept):
    out, rows, _ = swept
    first = (out / "table.tex").read_text().partition(r"\end{table}")[0]
    header, *lines = [line[:-3].split(" & ") for line in first.splitlines() if " & " in line]
    assert header == ["Method", "alpha=0.1", "alpha=100"]
    assert "Holm's correction for 4 tests" in first
    for number, row in enumerate(rows):
        cell = lines[number // 2][1 + number % 2]
        assert rf"{row['accuracy_mean']:.1f} $\pm$ {row['std_across_seeds']:.1f}" in cell
        best = max(other["accuracy_mean"] for other in rows[number % 2 :: 2])
        assert cell.startswith(r"\textbf") == (f"{best:.1f}" == f"{row['accuracy_mean']:.1f}")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_with_no_package(swept):
    shutil.copy(swept[0] / "table.tex", "table.tex")
    Path("paper.tex").write_text(
        r"\documentclass{article}\begin{document}\input{table}\end{document}"
    )
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, check=False
    )
    assert done.returncode == 0, done.stdout


def test_the_p_values_are_scipys_and_holms_adjustment_is_the_one_worked_by_hand():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 5))
    assert paired_p_value(ours - theirs) == pytest.approx(ttest_rel(ours, theirs).pvalue)
    adjusted = holm({"a": 0.04, "b": 0.01, "c": 0.03})
    assert adjusted == pytest.approx({"b": 0.03, "c": 0.06, "a": 0.06})


def test_no_column_is_all_na_and_a_method_without_flops_says_why(tiny, edit):
    edit("assert len(trainer.targets) > 4, 'too few'; trainer.fit(model)")
    fl_sim.sweep(grid={"method": ["fedavg", "three:Two"]}, **tiny, report=False)
    text = Path("run/table.tex").read_text()
    assert "SD across seeds" not in text and "Beat Local &" not in text
    assert re.search("three:Two has no FLOPs: it fails on 4 stand-in images.*too few", text)


def test_a_method_that_reads_its_tensors_values_has_flops(tiny):
    fedavg, fedproto = (
        count_flops(prepare(tiny | {"method": m}).plan) for m in ("fedavg", "fedproto")
    )
    assert fedproto.training == pytest.approx(fedavg.training + fedavg.inference, rel=0.01)
    assert count_flops(prepare(tiny | {"method": "fedala"}).plan).training >= fedavg.training


def test_on_vit_small_apfl_adds_about_seven_times_the_flops_that_fedperfix_adds(tiny):
    vit = tiny | {"model": "vit_small_patch16_224", "model_args": {}, "image_size": 224}
    fedavg, apfl, fedperfix = (
        count_flops(prepare(vit | {"method": method}).plan).training
        for method in ("fedavg", "apfl", "fedperfix")
    )
    adapters = 3 * 2 * 12 * 197 * (384 * 256 + 256 * 768)
    assert fedperfix - fedavg == pytest.approx(adapters)
    assert (apfl - fedavg) / adapters == pytest.approx(6.6, abs=0.05)
