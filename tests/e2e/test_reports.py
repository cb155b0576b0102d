"""What a run, a sweep and a site write for people to read."""

import base64
import json
import re
import shutil
import zlib
from pathlib import Path
from xml.etree import ElementTree

import pytest
from samples import (
    TINY,
    broken_links,
    command,
    flags,
    page_text,
    read_csv,
    write_domains,
    write_npz,
)
from sklearn import metrics

import fl_sim


@pytest.fixture(scope="module")
def run(patients, tmp_path_factory):
    out = tmp_path_factory.mktemp("clinical") / "run"
    fl_sim.run(**TINY, data=patients, method="fedavg", val_fraction=0.2, out=out)
    return out


def numbers(out):
    return json.loads((Path(out) / "evaluation.json").read_text())


@pytest.mark.parametrize("client", [None, "a", "b"])
def test_the_scores_are_scikit_learns_on_the_written_predictions(run, client):
    rows = [row for row in read_csv(run / "predictions.csv") if client in (None, row["client"])]
    true, called = ([row[key] for row in rows] for key in ("label", "predicted"))
    ours = numbers(run)["clients"][client] if client else numbers(run)["overall"]
    chances = [float(row["probability of well"]) for row in rows]
    assert ours["images"] == len(rows) and not ours["from_sums"]
    assert ours["accuracy"][0] == pytest.approx(100 * metrics.accuracy_score(true, called))
    assert ours["auc"][0] == pytest.approx(100 * metrics.roc_auc_score(true, chances), abs=0.1)
    for name, own in ours["per_class"].items():
        recall = metrics.recall_score(true, called, pos_label=name)
        assert own["sensitivity"][0] == pytest.approx(100 * recall)
        assert own["sensitivity"][1] <= own["sensitivity"][0] <= own["sensitivity"][2]
    table = [
        [own["called"].get(c, 0) for c in ("ill", "well")] for own in ours["per_class"].values()
    ]
    assert table == metrics.confusion_matrix(true, called).tolist()


def test_each_prediction_is_of_the_file_that_it_names(run, patients):
    assert command("export", run, "--out", "model")[0] == 0
    rows, listed = read_csv(run / "predictions.csv"), {r["path"]: r for r in read_csv(patients)}
    files = [Path(patients).parent / row["path"] for row in rows]
    Path("again.csv").write_text(command("predict", "model", *files, "--probabilities")[1])
    for row, again in zip(rows, read_csv("again.csv"), strict=True):
        assert row.items() >= listed[row["path"]].items()
        for column in ("probability of ill", "probability of well", "confidence"):
            assert float(again[column]) == pytest.approx(float(row[column]), abs=1e-4)


def test_the_sheet_has_the_mistakes_by_confidence_and_the_report_names_no_file(run):
    wrong = [row for row in read_csv(run / "predictions.csv") if row["label"] != row["predicted"]]
    confidence = {row["path"]: float(row["confidence"]) for row in wrong}
    shown = re.findall(r"p\d+-\d.png", page_text(run / "mistakes.html"))
    assert len(shown) == min(48, len(wrong)) > 1
    assert [confidence[name] for name in shown] == sorted(confidence.values())[::-1][:48]
    assert not re.search(r"p\d+-\d.png", page_text(run / "report.html"))


def test_every_plot_is_a_pdf_and_an_svg_too_and_every_link_leads_somewhere(run):
    plots = (run / "report.html").read_text().count("data:image/png")
    assert len(list(run.glob("plots/*.pdf"))) == len(list(run.glob("plots/*.svg"))) == plots >= 6
    assert all(file.read_bytes().startswith(b"%PDF") for file in run.glob("plots/*.pdf"))
    assert not broken_links(run / "report.html")
    drawn = (run / "plots/confusion-matrix.svg").read_text()
    for own in numbers(run)["overall"]["per_class"].values():
        assert all(f"<!-- {count} -->" in drawn for count in own["called"].values())


def test_without_the_decoded_images_the_report_is_rebuilt_and_the_predictions_stay(tiny):
    fl_sim.run(**tiny, cache_dir="cache")
    assert command("report", "run")[0] == 0
    before = Path("run/predictions.csv").read_text()
    shutil.rmtree("cache")
    status, _, errors = command("report", "run")
    assert status == 0 and "need the decoded images" in errors
    assert Path("run/predictions.csv").read_text() == before


@pytest.mark.report
@pytest.mark.plots
@pytest.mark.long
def test_names_stay_text_in_the_predictions_the_sheet_and_the_plots():
    write_domains(Path("data"), ["=a", "<b>"], classes=("=1+1", "<i>$x$--\x01"))
    fl_sim.run(**TINY | {"lr": 1e-9}, data="data", partition="domain", out="run")
    assert {row["client"] for row in read_csv("run/predictions.csv")} == {"'=a", "<b>"}
    for page in ("mistakes.html", "report.html"):
        assert "&lt;i&gt;" in (text := Path("run", page).read_text()) and "<i>" not in text
    assert all(ElementTree.parse(file).getroot().tag for file in Path("run").glob("plots/*.svg"))


@pytest.mark.plots
@pytest.mark.long
def test_a_sweep_has_paired_differences_bands_and_links_to_its_cells(patients):
    Path("grid.toml").write_text('[grid]\nmethod = ["fedavg", "local"]\nseed = [0, 1]\n')
    assert command("sweep", "grid.toml", *flags(TINY), "--data", patients, "--out", "out")[0] == 0
    cells = {cell.name.split("-")[0]: cell for cell in Path("out/cells").glob("*seed-0*")}
    gap = 0
    for cell in Path("out/cells").iterdir():
        assert command("report", cell)[0] == 0
        sign = 1 if cell.name.startswith("local") else -1
        gap += sign * numbers(cell)["overall"]["accuracy"][0] / 2
    assert command("report", "out")[0] == 0
    assert f"| local | 2 | {gap:+z.1f} (" in Path("out/table.md").read_text()
    assert 'id="band-0"' in Path("out/plots/accuracy-over-rounds.svg").read_text()
    assert f"cells/{cells['local'].name}/report.html" in Path("out/report.html").read_text()
    assert not broken_links("out/report.html")


def test_sites_give_the_simulations_scores_from_sums_and_keep_their_own_predictions(sites):
    sites.train(method="fedavg")
    fl_sim.run(**TINY, method="fedavg", data="data", partition="domain", out="simulated")
    assert [command("report", out)[0] for out in ("run", "simulated", "a")] == [0, 0, 0]
    real, simulated = numbers("run"), numbers("simulated")
    pairs = [(real["clients"][site], simulated["clients"][site]) for site in "abc"]
    for ours, theirs in [(real["overall"], simulated["overall"]), *pairs]:
        assert ours["from_sums"] and ours["auc"][0] == pytest.approx(theirs["auc"][0], abs=0.5)
        for name, own in ours["per_class"].items():
            assert own | {"auc": None} == theirs["per_class"][name] | {"auc": None}
    assert "Made from sums" in page_text("run/report.html")
    assert not Path("run/predictions.csv").exists()
    (own,) = Path("a/runs").glob("*/predictions.csv")
    expected = [row for row in read_csv("simulated/predictions.csv") if row["client"] == "a"]
    assert [row | {"path": f"a/{row['path']}"} for row in read_csv(own)] == expected


def test_no_message_grows_with_the_images(tiny, traffic):
    """Sums are compressed, so it is what they unpack to that must not grow."""

    def size(value):
        if isinstance(value, dict | list):
            return sum(map(size, value.values() if isinstance(value, dict) else value))
        return 1

    sizes = []
    for count in (90, 900):
        traffic.clear()
        data = write_npz(Path(f"{count}.npz"), count, classes=2)
        fl_sim.run(**tiny | {"data": data, "out": str(count)}, partition="iid", val_fraction=0.2)
        reports = [json.loads(one.reply_text) for one in traffic]
        packed = re.findall(
            r'"(?:confusion|ranks|moments|reliability)": "(.*?)"', json.dumps(reports)
        )
        tables = [len(zlib.decompress(base64.b64decode(text))) for text in packed]
        sent = [
            tensor.size for one in traffic for held in one.up.values() for tensor in held.values()
        ]
        sizes.append((size(reports), tables, sent))
    assert sizes[0] == sizes[1] and len(sizes[0][1]) == 3 * 2 * 4


def pages(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.suffix in (".html", ".svg"))


@pytest.mark.report
def test_without_a_report_a_run_writes_its_numbers_and_leaves_the_pages_for_later(tiny):
    fl_sim.run(**tiny | {"rounds": 1})
    status, output, _ = command("run", *flags(tiny), "--report", "false")
    assert (status, pages("run")) == (0, [])
    assert output.splitlines()[-1].startswith("to write the report: fl-sim report ")
    numbers = [Path("run", name) for name in ("evaluation.json", "predictions.csv")]
    written = [file.read_text() for file in numbers]
    assert command("report", "run")[0] == 0
    assert [file.read_text() for file in numbers] == written
    assert broken_links("run/report.html") == []


@pytest.mark.report
@pytest.mark.long
@pytest.mark.parametrize("study", ["sweep", "compare"])
def test_so_does_a_sweep_or_a_comparison(pretrained, patients, study, monkeypatch):
    monkeypatch.setattr("fl_sim.studies.compare.candidates._TRAINED", {(True, True): []})
    Path("grid.toml").write_text("grid = { seed = [0, 1] }")
    words = ["sweep", "grid.toml"] if study == "sweep" else ["compare"]
    words += flags(pretrained | {"data": patients, "out": "out", "report": False})
    assert command(*words)[0] == 0
    assert pages("out") == [] and list(Path("out").rglob("table.md"))
    assert "are finished already" in command(*words)[2]
    assert command("report", "out")[0] == 0
    runs = [summary.parent for summary in Path("out").rglob("summary.json")]
    assert len(runs) > 1 and all((run / "report.html").exists() for run in runs)
    assert broken_links("out/report.html") == []
