import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from hostile import write_site
from samples import command, metrics, page_text, write_domains

RUN = {"method": "closed-form", "epsilon": 8, "image_size": 8, "min_samples": 1}


@pytest.fixture
def limited(sites, seeded_noise):
    write_domains(Path("more"), "abc", each=40)
    for site in "abc":
        sites.point(site, Path("more", site), epsilon=30)
    return sites


def sent(site, kind):
    lines = Path(site, "sent.jsonl").read_text().splitlines()
    return [entry for entry in map(json.loads, lines) if entry["kind"] == kind]


@pytest.mark.report
@pytest.mark.plots
@pytest.mark.long
def test_every_report_marks_the_noise_and_the_sites_own_stays_exact(limited, caplog):
    limited.point("c", Path("more/c"))
    summary = limited.train(**RUN, test_fraction=0.3)
    assert (
        "a, b will use test-fraction 0.25 and val-fraction 0.15, and not the run's 0.3"
        in caplog.text
    )
    assert summary["privacy"]["noised_scores"] == summary["privacy"]["noised_sizes"] == ["a", "b"]
    assert [one["loss"] is None for one in summary["clients"].values()] == [True, True, False]
    assert summary["overall"]["noised"]

    # The overall accuracy, from the two sites' logs and the third's own figures.
    right, wrong = np.sum(
        [
            sent(s, "evaluate")[0]["report"]["evaluation"]["noised"]["test"]["tables"]["answers"]
            for s in "ab"
        ],
        0,
    )
    exact = summary["clients"]["c"]
    hits, count = right + exact["n_test"] * exact["accuracy"] / 100, right + wrong + exact["n_test"]
    assert summary["overall"]["accuracy"] == pytest.approx(100 * hits / count)

    assert command("report", "run")[0] == 0
    page, numbers = (
        page_text("run/report.html"),
        json.loads(Path("run/evaluation.json").read_text()),
    )
    assert "All the clients (noised)" in page and "a (noised)" in page and "c (noised)" not in page
    assert "The policies of c have no `epsilon`" in page
    assert [one["noised"] for one in numbers["clients"].values()] == [True, True, False]
    assert command("export", "run", "--out", "shared")[0] == 0
    card = Path("shared/model-card.md").read_text()
    assert "(noised)" in card and "by noised counts" in card

    status, output, _ = command("report", "a")
    own = json.loads(Path(output.split()[-1]).with_name("evaluation.json").read_text())["overall"]
    assert (status, own["noised"]) == (0, False)
    assert own["accuracy"][0] == pytest.approx(sent("a", "evaluate")[0]["own_accuracy"])
    officer = " ".join(page_text("a/sent.html").split())
    assert re.search("counts of the test results: [a-z ,]+ noised", officer, re.IGNORECASE)
    for words in (
        "epsilon 8 of 30",
        "class names: bar, dot, ring",
    ):
        assert words in officer
    command("report", "c")
    assert "test scores exact" in " ".join(page_text("c/sent.html").split())


@pytest.mark.long
def test_scores_leave_only_at_the_end_unless_patience_shares_the_budget_among_evaluations(
    limited, caplog
):
    given = RUN | {"method": "linear-probe", "rounds": 5, "eval_every": 2, "batch_size": 256}
    limited.train(**given)
    assert [
        set(one["report"]["evaluation"].get("noised", ())) for one in sent("a", "evaluate")
    ] == [set(), set(), {"val", "test"}]
    summary = limited.train(**given, patience=9, out="patient")
    assert (
        "`patience` reads up to 3 validation scores, which share the run's epsilon of 8"
        in caplog.text
    )
    scored = [record["val_accuracy"] for record in metrics("patient") if "val_accuracy" in record]
    assert summary["val_accuracy"] == max(scored) and summary["clients_scored"] == 3
    account = list(json.loads(Path("a/ledger.json").read_text())["runs"].values())[-1]
    (val,), (test,) = account["scores"]["val"], account["scores"]["test"]
    assert (val["steps"], test["steps"]) == (3, 1)
    assert val["noise"] == pytest.approx(test["noise"] * math.sqrt(3))


def test_scores_that_noise_drowns_come_with_warnings(sites, seeded_noise):
    for site in "abc":
        sites.restrict(site, epsilon=8)
    warnings = " ".join(sites.train(**RUN | {"epsilon": 0.3}, patience=1)["warnings"])
    for words in ("cannot show that the model does better than guessing", "largely chance"):
        assert words in warnings
    assert command("report", "run")[0] == 0


def test_exact_scores_leave_only_from_a_site_that_chooses_so_and_is_told_what_that_costs(limited):
    limited.point("a", write_site("patients"), epsilon=30, exact_scores=True, classes="ill,well")
    for site in "bc":
        limited.point(site, Path("patients/scans.csv"), epsilon=30)
    summary = limited.train(**RUN)
    assert [one["loss"] is None for one in summary["clients"].values()] == [False, True, True]
    assert summary["privacy"]["noised_sizes"] == ["a", "b", "c"]
    for text in (command("status", "a")[1], sent("a", "join")[0]["announcement"]):
        assert "no ε covers the validation and test patients" in text
    assert "1 run sent exact scores" in command("status", "a")[1]
    assert "exact" not in command("status", "b")[1]
