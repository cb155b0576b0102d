import csv
import json
import re
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from samples import command, flags, metrics, write_domains
from scipy import stats

from fl_sim.runs.plan import planning
from fl_sim.settings.fields import Settings


def sweep(text, settings, *words):
    Path("grid.toml").write_text(text)
    return command("sweep", "grid.toml", *flags(settings), *words)


def table(name="table.csv"):
    with Path("run", name).open() as file:
        return list(csv.DictReader(file))


def summaries(pattern):
    return [
        json.loads(path.read_text())
        for path in sorted(Path("run/cells").glob(f"{pattern}*/summary.json"))
    ]


@pytest.mark.long
def test_the_table_holds_what_the_runs_measured(tiny):
    text = """
        grid = { method = ["fedavg", "local", "small"], seed = [0, 1, 2] }
        methods.small = { method = "fedperfix", method-args = "hidden=2" }
    """
    assert sweep(text, tiny | {"fraction": 0.7})[0] == 0
    row, ours, local = table()[2], summaries("small"), summaries("local")
    means, baseline = (
        [one["accuracy_mean"] for one in runs] for runs in (ours, summaries("fedavg"))
    )
    own, alone = (
        np.array([[c["accuracy"] for c in one["clients"].values()] for one in runs])
        for runs in (ours, local)
    )
    low, high = stats.ttest_rel(means, baseline).confidence_interval()
    expected = {
        "accuracy_mean": own.mean(),
        "std_across_seeds": stats.tstd(means),
        "std_across_clients": own.std(axis=1).mean(),
        "worst_tenth": own.min(axis=1).mean(),
        "beat_local_percent": 100 * (own > alone).mean(),
        "gain_ci95_low": low,
        "gain_ci95_high": high,
        "private_parameters": 2 * (16 * 2 + 2 + 2 * 32 + 32) + 32 + 51,
    }
    assert {key: float(row[key]) for key in expected} == pytest.approx(expected)
    seen = {
        (
            str([r["trained"] for r in metrics(cell)]),
            str(json.loads((cell / "run.json").read_text())["holdings"]),
        )
        for cell in Path("run/cells").glob("*seed-1*")
    }
    assert len(seen) == 1  # the same split and the same sampled clients, for every method
    before = Path("run/table.md").read_text()
    Path("run/table.md").unlink()
    assert command("report", "run")[0] == 0
    assert Path("run/table.md").read_text() == before


def test_a_search_chooses_on_validation_even_where_the_test_disagrees(tiny):
    assert sweep("[grid]\nseed = [0]\n[search]\nmethod-args.scale = [1, 2]", tiny)[0] == 0
    for path, (val, test) in zip(
        sorted(Path("run/cells").glob("*/summary.json")), [(10, 90), (20, 30)], strict=True
    ):
        summary = json.loads(path.read_text())
        assert all(one["n_val"] for one in summary["clients"].values())
        path.write_text(json.dumps(summary | {"val_accuracy": val, "accuracy_mean": test}))
    command("report", "run")
    assert [(row["chosen"], row["accuracy_mean"]) for row in table()] == [("scale=2", "30.0")]
    assert "The effect of scale" in Path("run/report.html").read_text()


def test_a_failed_cell_is_shown_and_the_rest_still_run(tiny):
    text = """
        grid.method = ["broken", "fedavg"]
        methods.broken = { method = "faulty:Faulty", method-args = "clients=c00+c01" }
    """
    status, output, errors = sweep(text, tiny)
    assert (status, [row["status"] for row in table()]) == (
        1,
        ["failed (1 of 1 cells)", "completed"],
    )
    assert "broken (failed" in output
    assert "1 of 2 cells failed" in errors


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[grid]\nmethod = ["fedavg", "fedrap"]', "Did you mean 'fedrep'?"),
        ("[grid]\nalpha = [1, -1]", "alpha=-1"),
        ("[grid]\nalpah = [1]", "Did you mean 'alpha'?"),
        ("[grid]\nalpha = 1", "should be a list"),
        ("[grid]\nseed = [1, 1]", "twice"),
        ('[grid]\nmethod = ["fedavg"]\n[methods.fedagv]\nseed = 1', "not in the grid"),
        ("val-fraction = 0\n[grid]\n[search]\nalpha = [1, 2]", "validation split"),
        (
            f"[grid]\nseed = {list(range(101))}\nalpha = {list(range(100))}",
            "10,100 cells; the limit is 10,000",
        ),
        ('[grid]\npreset = ["fedavg", "local"]', "sets a method"),
        ("[grid]\n[methods.fedperfix.grid]\nseed = [1, 2]", "belongs in [grid]"),
        ('partition = "iid"\ngrid.method = ["fedavg", "linear-probe"]', "default val-fraction"),
        ("alpha = 1", "needs a [grid]"),
    ],
)
def test_every_cell_is_validated_before_any_runs(tiny, text, cause):
    status, _, errors = sweep(text, tiny)
    assert (status, Path("run").exists()) == (2, False)
    assert cause in errors


@pytest.mark.report
@pytest.mark.plots
@pytest.mark.long
def test_names_stay_text_in_html_latex_markdown_and_csv(tiny, tmp_path):
    names = ["<b>a&b_1%", "=1+1", "$x^$"]
    settings = tiny | {
        "data": write_domains(tmp_path / "data", names),
        "partition": "domain",
        "method": "fedavg",
        "clients": 2,
    }
    assert sweep(f"[grid]\ntarget = {json.dumps(names[:2])}", settings)[0] == 0
    for page in Path("run").rglob("report.html"):
        text = page.read_text()
        assert "<b>" not in text
        assert "&lt;b&gt;a&amp;b_1%" in text
        assert not re.search(r'src="(?!data:)', text)
        for address in re.findall(r'href="(?!data:|#)([^"]*)', text):
            assert (page.parent / unquote(address)).is_file()
    assert r"\textless{}b\textgreater{}a\&b\_1\%" in Path("run/table.tex").read_text()
    assert r"| Method | &lt;b&gt;a&amp;b\_1% | =1+1 | Mean |" in Path("run/table.md").read_text()
    assert [row["target"] for row in table()] == ["<b>a&b_1%", "'=1+1"]
    assert {row["client"] for row in table("clients.csv")} == {"<b>a&b_1%", "'=1+1", "$x^$"}


def test_each_cell_is_validated_once_and_planned_once(tiny, monkeypatch):
    calls = []

    def counted(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (calls.append(name), real(*a, **k))[1])

    counted(Settings, "__init__")
    counted(planning, "plan_job")
    assert sweep("[grid]\nseed = [0, 1, 2]", tiny)[0] == 0
    assert (calls.count("__init__"), calls.count("plan_job")) == (3, 3)
