import json
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from samples import TINY, broken_links, command, flags, outcome, page_text, write_patients

import fl_sim
from fl_sim.metrics.confidence_intervals import Estimate
from fl_sim.studies.compare.answer import answer
from fl_sim.studies.compare.recommendation import recommendation
from fl_sim.studies.compare.report import read_outcome


@pytest.fixture(scope="module", autouse=True)
def blank_plots():
    """Rendering takes far longer than these runs, and test_clinical_reports.py covers it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
        yield


@pytest.fixture(scope="module")
def compared(pretrained, patients, tmp_path_factory):
    out = tmp_path_factory.mktemp("compared") / "out"
    status, printed, logged = command(
        "compare", *flags(pretrained), "--data", patients, "--out", out
    )
    assert status == 0, logged
    return out, json.loads((out / "comparison.json").read_text()), printed, logged


@pytest.mark.long
def test_it_says_how_long_it_will_take_and_its_report_opens_with_the_answer(compared):
    out, numbers, printed, logged = compared
    assert re.search(
        r"7 candidates to run, which will take about \d+ (s|min)\n.*cell 1/7", logged, re.S
    )
    sentences = [*numbers["summary"], *numbers["answer"]]
    assert numbers["learned"] and all(sentence in printed for sentence in sentences)
    text = page_text(out / "report.html")
    assert re.search(
        ".*".join(map(re.escape, [*sentences, "Candidates", "Sensitivity"])), text, re.S
    )
    for question in ("alone", "pooling", "Validation chose", r"a \(.*b \(|b \(.*a \(", "95%"):
        assert re.search(question, "\n".join(sentences))
    assert not broken_links(out / "report.html")


@pytest.mark.long
def test_the_winner_is_not_pooled_and_its_file_repeats_it(compared):
    out, numbers, *_ = compared
    assert "pooled" not in numbers["winner"]
    assert command("run", out / "winner.toml", "--out", "again")[0] == 0
    assert outcome("again") == outcome(out / numbers["candidates"][numbers["winner"]]["folder"])


@pytest.mark.long
def test_repeating_it_trains_nothing_and_report_rebuilds_its_page(compared, pretrained, patients):
    out, numbers, *_ = compared
    seen, page = [], (out / "report.html").read_text()
    assert fl_sim.compare(**pretrained, data=patients, out=out, on_round=seen.append) == numbers
    (out / "report.html").unlink()
    assert command("report", out)[0] == 0
    assert not seen and (out / "report.html").read_text() == page


@pytest.mark.parametrize(
    ("gap", "alone", "pooled"),
    [
        ((5, 1, 9), "Federating beats each site alone", "better than pooling"),
        ((5, -2, 9), "cannot tell whether federating beats", "at most 2.0 points behind"),
        ((-5, -9, -1), "worse than each site alone", "5.0 points behind pooling"),
        ((0, -0.4, 0.3), "cannot tell whether federating beats", "to within a point"),
        (None, "cannot tell whether federating beats", "cannot tell how far"),
    ],
)
@pytest.mark.long
def test_the_sentences_follow_the_intervals(compared, gap, alone, pooled):
    result = read_outcome(compared[0])
    vars(result).update(dict.fromkeys(["over_alone", "over_pooled"], gap and Estimate(*gap)))
    assert alone in answer(result)[0] and pooled in answer(result)[1]


@pytest.mark.parametrize(
    ("gain", "words"),
    [
        ((5, 1, 9), r"Federate, with closed-form: it raises the AUC by \+5.0 .* harms b \(-14.0\)"),
        ((-5, -9, -1), "Do not federate"),
        ((3, -5, 11), r"Collect more: .* --folds 5; on one split, about [\d,]+0 more patients"),
    ],
)
@pytest.mark.long
def test_the_recommendation_says_what_to_do_and_names_a_site_that_is_harmed(compared, gain, words):
    result = read_outcome(compared[0])
    by_site = {"a": Estimate(-3, -9, 3), "b": Estimate(-14, -20, -8)}
    vars(result).update(over_alone=Estimate(*gain), over_alone_by_site=by_site)
    assert re.match(words, recommendation(result))


@pytest.mark.long
def test_a_tie_goes_to_the_simplest_candidate_but_a_stored_comparison_keeps_its_winner(
    compared, monkeypatch
):
    shutil.copytree(compared[0], "copy")
    monkeypatch.setattr("fl_sim.studies.compare.selection._validation_score", lambda _: 90.0)
    stored = Path("copy/comparison.json")
    stored.write_text(json.dumps(compared[1] | {"winner": "lora, federated"}))
    assert read_outcome(Path("copy")).winner.name == "lora, federated"
    stored.unlink()
    assert read_outcome(Path("copy")).winner.name == "closed-form, alone"


@pytest.mark.long
def test_other_test_labels_change_no_choice_and_an_interrupted_one_resumes(pretrained):
    rng, arrays = np.random.default_rng(0), {}
    for split, count in (("train", 80), ("val", 40), ("test", 60)):
        labels = arrays[f"{split}_labels"] = np.arange(count) % 2
        shade = 100 + 25 * labels[:, None, None] + rng.normal(0, 50, (count, 8, 8))
        arrays[f"{split}_images"] = shade.clip(0, 255).astype(np.uint8)

    def stop(record):
        if record["candidate"] == "lora, alone":
            raise KeyboardInterrupt

    given = pretrained | {"data": "set.npz", "keep_splits": True, "partition": "iid", "clients": 2}
    np.savez("set.npz", **arrays)
    first = fl_sim.compare(**given, out="first")
    np.savez("set.npz", **arrays | {"test_labels": 1 - arrays["test_labels"]})
    with pytest.raises(KeyboardInterrupt):
        fl_sim.compare(**given, out="second", on_round=stop)
    second = fl_sim.compare(**given, out="second")
    assert Path("first/winner.toml").read_text() == Path("second/winner.toml").read_text()
    for name, one in first["candidates"].items():
        assert one["validation"] == second["candidates"][name]["validation"]
    assert first["learned"] and not second["learned"]


@pytest.mark.long
def test_with_shuffled_labels_nothing_was_learned(pretrained):
    data = write_patients(Path("scans"), 96, shuffled=True)
    assert not fl_sim.compare(**pretrained, data=data, out="out")["learned"]
    text = page_text("out/report.html")
    assert "Nothing was learned" in text and "Do not deploy" in text
    assert "Validation chose" not in text and "(winner)" not in text


@pytest.mark.long
def test_a_failed_candidate_is_named_and_the_command_fails(patients):
    given = TINY | {"model": "vit_mini", "rounds": 1, "method": "faulty:AlwaysFails"}
    status, _, logged = command("compare", *flags(given), "--data", patients, "--out", "out")
    assert status == 1 and "1 of 6 cells failed" in logged
    assert "faulty:AlwaysFails, federated has no result" in page_text("out/report.html")
    assert tomllib.loads(Path("out/winner.toml").read_text())["scope"] != "pooled"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"scope": "alone"}, "every scope itself"),
        ({"target": "a"}, "use a sweep"),
        ({"method_args": "rank=2"}, "Give the `method`"),
        ({"val_fraction": 0}, "validation images"),
        ({"out": "."}, "not a comparison's folder"),
    ],
)
def test_what_cannot_be_compared_is_refused_before_training(pretrained, patients, change, cause):
    Path("notes.txt").touch()
    with pytest.raises(fl_sim.InputError, match=cause):
        fl_sim.compare(**pretrained | {"data": patients, "out": "out"} | change)
    assert not Path("out").exists()
