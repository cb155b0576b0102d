"""`compare` with cross-validation, across sites, and under `epsilon`."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
from samples import TINY, broken_links, command, flags, page_text, read_csv, write_patients
from sklearn.metrics import roc_auc_score

import fl_sim
from fl_sim.training.feature_store import FeatureStore

pytestmark = pytest.mark.long

HEADS = {"candidates": "closed-form", "report": False}


def read(path):
    return json.loads(Path(path).read_text())


def predicted(out, folder):
    return read_csv(Path(out, folder, "predictions.csv"))


@pytest.fixture(scope="module")
def three_sites(tmp_path_factory):
    return write_patients(tmp_path_factory.mktemp("data") / "scans", 150, sites="abc")


@pytest.fixture(scope="module")
def folded(pretrained, three_sites, tmp_path_factory):
    out = tmp_path_factory.mktemp("folded") / "out"
    given = pretrained | HEADS | {"data": three_sites, "folds": 3, "positive": "ill", "out": out}
    return given, fl_sim.compare(**given)


def test_the_figure_is_the_auc_of_every_patient_within_each_site_and_fold(folded):
    given, numbers = folded
    candidate = numbers["candidates"]["closed-form, federated"]
    paths, areas, weights = [], [], []
    for fold, folder in enumerate(candidate["folders"], start=1):
        again = pretrained_run(given, f"fold{fold}", fold=fold)
        assert again["clients"] == read(given["out"] / folder / "summary.json")["clients"]
        rows = read_csv(f"fold{fold}/predictions.csv")
        paths += [row["path"] for row in rows]
        for site in "abc":
            own = [row for row in rows if row["client"] == site]
            is_ill = np.array([row["label"] == "ill" for row in own])
            areas.append(roc_auc_score(is_ill, [float(row["probability of ill"]) for row in own]))
            weights.append(is_ill.sum() * (~is_ill).sum() / (len(own) + 1))
    assert len(paths) == len(set(paths)) == 450
    assert candidate["test"][0] == pytest.approx(100 * np.average(areas, weights=weights), abs=0.05)


def pretrained_run(given, out, **change):
    """Run the federated closed-form candidate by itself."""
    own = {"method": "closed-form", "val_fraction": 0.15, "class_weights": "balanced", "out": out}
    kept = {key: value for key, value in given.items() if key not in HEADS}
    summary = fl_sim.run(**kept | own | {"select_by": "auc", "blind_split": True} | change)
    assert command("report", out)[0] == 0
    return summary


def test_the_page_opens_with_what_to_do_how_sure_that_is_and_a_new_hospital(folded):
    given, numbers = folded
    assert command("report", given["out"])[0] == 0
    assert read(given["out"] / "comparison.json") == numbers
    what, how_sure, elsewhere = numbers["summary"]
    assert what == numbers["recommendation"] and what.lower().startswith(numbers["decision"])
    assert "450 test images of 150 patients, each tested once in 3 folds" in how_sure
    assert elsewhere.startswith("A new hospital can expect an AUC of about")
    text = page_text(given["out"] / "report.html")
    order = [*numbers["summary"], "Sensitivity", "A hospital that took no part", "Candidates"]
    assert [text.index(words) for words in order] == sorted(text.index(words) for words in order)
    assert "the folds' probabilities are pooled" in text
    assert not broken_links(given["out"] / "report.html")
    assert not {"fold", "folds"} & set(tomllib.loads((given["out"] / "winner.toml").read_text()))


def test_each_model_at_its_own_site_scores_as_its_candidate_did(folded):
    _, numbers = folded
    assert list(numbers["cross_site"]) == ["a", "b", "c", "federated"]
    for site, (gain, *_) in numbers["federated_minus_alone_by_client"].items():
        federated, own = (numbers["cross_site"][name][site][0] for name in ("federated", site))
        assert federated - own == pytest.approx(gain, abs=1e-6)


def test_a_site_left_out_gets_the_figures_of_a_run_with_that_target(pretrained, domains):
    given = pretrained | {"data": domains, "partition": "domain"}
    left_out = fl_sim.compare(**given | HEADS, out="out")["unseen_site"]
    assert list(left_out) == ["art", "photo", "sketch", "toon"]
    for site in ("art", "toon"):
        pretrained_run(given, site, target=site)
        theirs = read(f"{site}/evaluation.json")["target"]
        assert left_out[site]["images"] == theirs["images"] == 24
        for score in ("accuracy", "balanced_accuracy", "auc"):
            assert left_out[site][score] == pytest.approx(theirs[score])


def test_the_folds_pass_each_image_through_the_network_once(pretrained, monkeypatch):
    counts, compute = [], FeatureStore._compute

    def counting(loader, *arguments):
        counts.append(len(embeddings := compute(loader, *arguments)))
        return embeddings

    monkeypatch.setattr(FeatureStore, "_compute", counting)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("empty").absolute()))
    fl_sim.compare(**pretrained | HEADS, data=write_patients(Path("scans"), 60), folds=2, out="out")
    assert sum(counts) == 180


def test_a_folds_test_labels_change_no_choice_in_it_and_a_killed_comparison_resumes(pretrained):
    data = Path(write_patients(Path("scans"), 96))
    given = pretrained | {"data": data, "folds": 2, "candidates": "closed-form,lora", "rounds": 1}
    first = fl_sim.compare(**given, out="first")
    (folder, _) = first["candidates"]["lora, alone"]["folders"]
    command("report", f"first/{folder}")
    tested = {row["path"].rpartition("/")[2] for row in predicted("first", folder)}

    def stop(record):
        if (record["candidate"], record["fold"]) == ("lora, alone", 2):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fl_sim.compare(**given, out="resumed", on_round=stop)
    assert fl_sim.compare(**given, out="resumed") == first

    rows = [row.split(",") for row in data.read_text().splitlines()]
    for row in rows:
        if row[0] in tested:
            row[1] = {"ill": "well", "well": "ill"}[row[1]]
    data.write_text("\n".join(map(",".join, rows)))
    second = fl_sim.compare(**given, out="second")
    assert len(tested) == 144 and second["chosen_by_fold"][0] == first["chosen_by_fold"][0]
    for one in first["candidates"].values():
        before, after = (
            read(Path(out, one["folder"], "summary.json")) for out in ("first", "second")
        )
        assert before["val_score"] == after["val_score"]
        assert before["reported_round"] == after["reported_round"]
        assert before["overall"]["auc"] == pytest.approx(100 - after["overall"]["auc"])


def test_under_epsilon_the_winner_is_a_private_run_and_privacy_has_a_price(pretrained, three_sites):
    numbers = fl_sim.compare(**pretrained | HEADS, data=three_sites, epsilon=50, out="out")
    private, plain = (
        numbers["candidates"][f"closed-form{name}, federated"] for name in ("", " without noise")
    )
    cost = numbers["federated_minus_no_noise"][0]
    assert cost == pytest.approx(private["test"][0] - plain["test"][0]) and cost != 0
    assert any(text.startswith("Privacy at ε = 50 changes") for text in numbers["answer"])
    assert (
        "without noise" not in numbers["winner"]
        and "before any privacy noise" in numbers["summary"][2]
    )
    assert command("run", "out/winner.toml", "--out", "again")[0] == 0
    again = read("again/summary.json")
    assert 0 < again["privacy"]["epsilon"] <= 50
    stored = read(Path("out", numbers["candidates"][numbers["winner"]]["folder"], "summary.json"))
    assert again["clients"] == stored["clients"]


def test_every_usual_candidate_can_run_privately(pretrained, three_sites):
    given = pretrained | {"data": three_sites, "epsilon": 50, "rounds": 1, "report": False}
    numbers = fl_sim.compare(**given, out="out")
    assert {one["status"] for one in numbers["candidates"].values()} == {"completed"}
    assert {"lora, federated", "fedperfix-prefix-only, federated"} < set(numbers["candidates"])


def test_without_weights_each_sites_own_network_is_scored_at_the_others(three_sites):
    given = TINY | HEADS | {"model": "vit_mini", "candidates": "fedavg", "rounds": 3}
    numbers = fl_sim.compare(**given, data=three_sites, out="out")
    assert numbers["unseen_site"] == {} and "not pretrained" in numbers["summary"][-1]
    for site, (gain, *_) in numbers["federated_minus_alone_by_client"].items():
        federated, own = (numbers["cross_site"][name][site][0] for name in ("federated", site))
        assert federated - own == pytest.approx(gain, abs=1e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"folds": 0}, "folds"),
        ({"folds": 21}, "folds"),
        ({"folds": 3, "fold": 1}, "every fold itself"),
        ({"candidates": "closed-from"}, "closed-form"),
    ],
)
def test_bad_folds_and_candidates_are_refused_before_training(pretrained, patients, change, cause):
    with pytest.raises(fl_sim.InputError, match=cause):
        fl_sim.compare(**pretrained | change, data=patients, out="out")
    assert not Path("out").exists()


def test_a_run_says_that_it_does_not_cross_validate(tiny):
    assert "not `fl-sim compare`" in command("run", *flags(tiny), "--folds", 5)[2]
