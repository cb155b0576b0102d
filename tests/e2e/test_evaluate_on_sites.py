"""`evaluate`, `data`, `positive` and `subgroups` on real sites, under each kind of policy."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from clinic import RUN, export, point_sites, rows_where, write_clinic
from local_sites import entries
from PIL import Image
from samples import command, page_text, write_tiny_weights

import fl_sim
from fl_sim.data.partitions.samples import SPLIT_NAMES
from fl_sim.io.tensors import load_tensors, save_tensors
from fl_sim.privacy import gaussian
from fl_sim.site.approvals import Approvals
from fl_sim.site.state import SiteState
from fl_sim.utils.errors import InputError, RunError

REPORTED = {"positive": "2,3,4", "subgroups": "sex,age:50:70"}
ON_SITES = {"federation": "kit", "site_timeout": 0.01, "report": False, "out": "there"}
ALLOWING = {"evaluate": True, "statistics": True}


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture
def weights(pretrained):
    Path("weights").mkdir()
    return (
        pretrained | RUN | {"weights": write_tiny_weights(Path("weights/w.safetensors").absolute())}
    )


@pytest.fixture
def data(sites):
    manifest = write_clinic("all.csv", range(240), sites="abc", hard_from=70)
    point_sites(sites, manifest)
    return manifest


@pytest.fixture
def model(weights):
    """A model of other patients than the sites have."""
    fl_sim.run(**weights, data=write_clinic("own.csv", range(1000, 1100)), out="own")
    return export("own", "model", "--sensitivity", 90, "--positive", "2,3,4")


def assert_same_counts(real, simulated):
    assert real["images"] == simulated["images"]
    assert real["accuracy"] == pytest.approx(simulated["accuracy"])
    assert real["auc"][0] == pytest.approx(simulated["auc"][0], abs=0.5)
    assert {k: v["called"] for k, v in real["per_class"].items()} == {
        k: v["called"] for k, v in simulated["per_class"].items()
    }


def assert_same_results(real, simulated):
    assert_same_counts(real["overall"], simulated["overall"])
    groups = [(real["by_patient"], simulated["by_patient"])]
    for column, values in simulated["subgroups"].items():
        assert list(real["subgroups"][column]) == list(values)
        groups += zip(real["subgroups"][column].values(), values.values(), strict=True)
    assert len(groups) == 6
    for ours, theirs in groups:
        assert_same_counts(ours, theirs)
    for ours, theirs in [(real, simulated), *groups]:
        for key in ("sensitivity", "specificity"):
            assert ours["positive"][key] == pytest.approx(theirs["positive"][key])
        assert ours["positive"]["auc"][0] == pytest.approx(theirs["positive"]["auc"][0], abs=0.1)


def statistics(*words):
    status, printed, logged = command("data", "--json", *words)
    assert status == 0, logged
    return json.loads(printed)["cohort"]


def test_sites_give_the_simulations_scores_and_cohort_in_sums_alone(data, model):
    real = fl_sim.evaluate(model, **ON_SITES | {"report": True}, **REPORTED)
    simulated = fl_sim.evaluate(model, data=data, report=False, **REPORTED)
    assert_same_results(real, simulated)
    assert real["cohort"] == simulated["cohort"] and real["overall"]["from_sums"]
    assert statistics("--federation", "kit", "--out", "there") == statistics("--data", data)
    assert "Mean grey level" in page_text("there/data.html")
    sent = json.dumps(
        [entry["report"] for kind in ("score", "statistics") for entry in entries("a", kind)]
    )
    assert "eyes/" not in sent and '"p3"' not in sent
    assert not any(entry["tensors"] for entry in entries("a", "score"))
    assert "scoring closed-form on vit_mini" in entries("a", "score")[-1]["announcement"]
    assert command("report", "a")[0] == 0
    assert "results by age" in page_text("a/sent.html")


@pytest.mark.long
def test_a_run_on_sites_gives_the_simulations_subgroups_and_evaluate_repeats_it(
    sites, data, weights
):
    sites.train(**weights, **REPORTED)
    fl_sim.run(**weights, **REPORTED, data=data, out="simulated")
    assert [command("report", run)[0] for run in ("run", "simulated", "a")] == [0, 0, 0]
    assert_same_results(read("run/evaluation.json"), read("simulated/evaluation.json"))
    thresholds = [
        fl_sim.load(export(run, f"{run}-model", "--sensitivity", 80)).threshold
        for run in ("run", "simulated")
    ]
    assert thresholds[0] == pytest.approx(thresholds[1], abs=1e-3)
    numbers = fl_sim.evaluate(export("run", "model"), **ON_SITES, **REPORTED)
    assert_same_results(numbers, read("run/evaluation.json"))
    assert numbers["checked"] and numbers["left_out"] == {"images": 360, "patients": 180}
    on_site = fl_sim.evaluate(export("a", "at-a"), data="a.csv", report=False)
    assert on_site["checked"] and on_site["left_out"]["patients"] == 60
    shutil.rmtree("b/runs")
    partly = fl_sim.evaluate("at-a", data="b.csv", report=False, out="partly")
    assert not partly["checked"] and "only the patients of a, c" in partly["warnings"][0]
    assert "b could not check" in fl_sim.evaluate("model", **ON_SITES)["warnings"][0]


@pytest.mark.long
def test_a_sites_record_of_one_models_run_does_not_vouch_for_the_other_model(sites, data, weights):
    for out in ("first", "second"):
        sites.train(**weights, out=out)
        export(out, f"{out}-model")
    shutil.rmtree(SiteState(Path("b")).run(sites.job_of("second").run_id))
    numbers = fl_sim.evaluate("first-model", "second-model", data="b.csv", report=False)
    assert not numbers["checked"]
    assert "only the patients of a, c, and second-model was" in numbers["warnings"][0]


def test_two_models_get_unpaired_intervals_on_sites(data, model):
    other = export("own", "other", "--recalibrate")
    real = fl_sim.evaluate(model, other, **ON_SITES)["difference"]["positive_auc"]
    paired = fl_sim.evaluate(model, other, data=data, report=False)["difference"]["positive_auc"]
    assert real[0] == pytest.approx(paired[0], abs=0.1)
    assert real[2] - real[1] > 2 * (paired[2] - paired[1])


@pytest.mark.parametrize("policy", [{"approve": False}, {"epsilon": 8}, {"evaluate": False}])
def test_a_policy_without_the_new_keys_refuses_both_commands(sites, data, model, policy):
    sites.point("b", Path("b.csv"), **policy)
    with pytest.raises(InputError, match=r"'b' cannot.*needs `evaluate = true`"):
        fl_sim.evaluate(model, **ON_SITES, epsilon=1)
    status, _, logged = command("data", "--federation", "kit", "--epsilon", 1)
    assert status == 2 and "needs `statistics = true`" in logged
    answers = [entry["report"] for kind in ("score", "statistics") for entry in entries("a", kind)]
    assert answers == [{"client": "a", "survey": {}}] * 2  # the others have sent nothing either


def test_such_a_policy_sends_no_subgroups_in_a_run(sites, data, weights):
    sites.point("b", Path("b.csv"), approve=False)
    summary = sites.train(**weights, **REPORTED)
    assert any("by sex leave out b." in text for text in summary["warnings"])
    details = entries("b", "evaluate")[-1]["report"]["evaluation"]["details"]["test"]
    assert details.keys() == {"labels", "everyone"}


def test_a_site_scores_only_a_model_that_it_would_accept_for_a_run(sites, data, model):
    for policy, message in [
        ({"methods": "lora"}, "does not accept the method closed-form"),
        ({"weights": "other.safetensors"}, "does not accept the weights w.safetensors"),
    ]:
        sites.point("a", Path("a.csv"), **ALLOWING, **policy)
        with pytest.raises(InputError, match=message):
            fl_sim.evaluate(model, **ON_SITES)
    sites.point("a", Path("a.csv"), **ALLOWING, methods="closed-form", weights="w.safetensors")
    assert fl_sim.evaluate(model, **ON_SITES)["overall"]["images"] == 480
    crafted = {
        name: one.copy() for name, one in load_tensors(Path("model/model.safetensors"))[0].items()
    }
    crafted["blocks.0.attn.qkv.weight"] += 0.1
    save_tensors(Path("model/model.safetensors"), crafted)
    with pytest.raises(InputError, match="leaves some weights as they were"):
        fl_sim.evaluate(model, **ON_SITES)


def test_an_approval_is_for_one_request_and_those_weights(sites, data, model, monkeypatch):
    monkeypatch.setattr("fl_sim.site.approvals.ANSWER_SECONDS", 0)
    sites.point("a", Path("a.csv"), **ALLOWING, approve=True)
    approvals = Approvals(SiteState(Path("a")))

    def is_held_up(folder):
        try:
            fl_sim.evaluate(folder, **ON_SITES, subgroups="sex")
        except RunError:
            return True
        return False

    assert is_held_up(model)
    (request,) = approvals.waiting()
    assert "with no training" in request["summary"] and "by sex" in request["summary"]
    approvals.answer(request["id"], True)
    assert is_held_up(export("own", "other", "--recalibrate"))
    assert [is_held_up(model), is_held_up(model)] == [False, True]


@pytest.mark.parametrize("column", ["group", "path", "name1", "age", "height"])
def test_a_site_reports_by_no_column_that_could_name_a_patient(sites, data, model, column):
    with pytest.raises(InputError, match=f"allows no scores by '{column}'"):
        fl_sim.evaluate(model, **ON_SITES, subgroups=column)


def test_a_value_that_one_patient_has_is_never_named(sites, data, model):
    text = Path("a.csv").read_text()
    Path("a.csv").write_text(text.replace(",p0,F,", ",p0,Ola,").replace(",p0,M,", ",p0,Ola,"))
    numbers = fl_sim.evaluate(model, **ON_SITES, subgroups="sex")
    assert list(numbers["subgroups"]["sex"]) == ["F", "M"]
    assert "Ola" in Path("a.csv").read_text() and "Ola" not in Path("a/sent.jsonl").read_text()
    warning = "the subgroups by sex are incomplete, since a withheld those with too few patients."
    assert warning in numbers["warnings"]


def test_min_count_withholds_small_groups_and_those_that_would_show_them(sites, data, model):
    point_sites(sites, data, **ALLOWING, min_count=4)
    kept = lambda row: row["label"] != "4" or row["group"] in ("p12", "p27")  # noqa: E731
    sites.point("a", rows_where("a.csv", "few.csv", kept), **ALLOWING, min_count=4)
    classes = statistics("--federation", "kit")["a"]["classes"]
    assert classes["4"] is None and list(classes.values()).count(None) == 2
    numbers = fl_sim.evaluate(model, **ON_SITES | {"report": True}, subgroups="age:31:60")
    assert numbers["overall"] is None and "Sites with a min-count" in page_text("there/report.html")
    local = fl_sim.evaluate(model, data="b.csv", subgroups="age:31:60", report=False)
    assert numbers["clients"]["b"]["auc"] == pytest.approx(local["positive"]["auc"])
    shown = {site: numbers["subgroups"][f"age at {site}"] for site in "abc"}
    assert all(row["patients"] >= 4 for rows in shown.values() for row in rows.values())
    for site, rows in shown.items():
        hidden = numbers["clients"][site]["patients"] - sum(
            row["patients"] for row in rows.values()
        )
        assert hidden == 0 or hidden >= 4
    assert any(len(rows) == 1 for rows in shown.values())
    assert "sums" not in json.dumps([entry["report"] for entry in entries("b", "score")])


def spent(site="a"):
    """Each account's noise, by split."""
    accounts = SiteState(Path(site)).read_ledger().runs.values()
    return [{k: [m.noise for m in v] for k, v in one.used.items() if v} for one in accounts]


def test_under_a_limit_both_commands_are_noised_and_charged_to_every_split(
    sites, data, model, seeded_noise
):
    point_sites(sites, data, **ALLOWING, epsilon=8)
    with pytest.raises(InputError, match="this request has no `epsilon`"):
        fl_sim.evaluate(model, **ON_SITES)
    cohort = statistics("--federation", "kit", "--epsilon", 3)["a"]
    numbers = fl_sim.evaluate(model, **ON_SITES | {"report": True}, **REPORTED, epsilon=3)
    assert cohort["images"] is None and abs(cohort["patients"] - 80) < 4 * cohort["noise"]
    exact = fl_sim.evaluate(model, data=data, report=False)["positive"]["sensitivity"][0]
    _, low, high = numbers["positive"]["sensitivity"]
    assert numbers["positive"]["noised"] and low < exact < high and not numbers["subgroups"]
    assert spent() == [{split: [pytest.approx(1.39, abs=0.01)] for split in SPLIT_NAMES}] * 2
    for entry in entries("a", "score")[-1:] + entries("a", "statistics")[-1:]:
        answer = entry["report"]["survey"]
        assert answer.keys() - {"evaluations", "noised_cohort"} == {"classes", "limit"}
        assert all(one.keys() == {"noised"} for one in answer.get("evaluations", ()))
    status, _, logged = command("data", "--federation", "kit", "--epsilon", 7)
    assert status == 2 and "is left, and this request asks 7" in logged and len(spent()) == 2
    assert "privacy spent: epsilon 5.1" in command("status", "a")[1]


def test_a_limited_site_scores_its_own_model_on_its_test_split_alone(sites, data, weights):
    point_sites(sites, data, **ALLOWING, epsilon=100)
    sites.train(**weights, epsilon=3)
    numbers = fl_sim.evaluate(export("run", "model"), **ON_SITES, epsilon=20)
    assert list(spent()[1]) == ["test"] and numbers["checked"]
    assert 35 < numbers["overall"]["images"] < 85


@pytest.mark.parametrize("kind", ["score", "statistics"])
def test_one_more_patient_moves_a_release_by_no_more_than_its_noise_allows(
    sites, data, model, kind, monkeypatch
):
    released = []

    def record(values, deviation, *rest):
        released[-1].append((values / deviation).ravel())
        return gaussian.add_noise(values, deviation, *rest)

    for module in ("metrics.noised_tables", "site.limited_queries"):
        monkeypatch.setattr(f"fl_sim.{module}.add_noise", record)
    larger = Path("larger.csv")
    rows = [f"eyes/{1000 + at}l.png,{at % 5},a,new,F,50\n" for at in range(6)]
    larger.write_text(Path("a.csv").read_text() + "".join(rows))
    for manifest in (Path("a.csv"), larger):
        released.append([])
        sites.point("a", manifest, **ALLOWING, epsilon=100)
        if kind == "score":
            fl_sim.evaluate(model, model, **ON_SITES, epsilon=2)
        else:
            statistics("--federation", "kit", "--epsilon", 2)
    shift = np.linalg.norm(np.concatenate(released[1]) - np.concatenate(released[0]))
    assert 0.3 < shift * spent()[0]["train"][0] <= 1


def test_a_repeated_request_gets_the_same_noise_and_other_terms_are_refused(
    sites, data, monkeypatch
):
    point_sites(sites, data, **ALLOWING, epsilon=8)
    monkeypatch.setattr(
        "local_sites.uuid", SimpleNamespace(uuid4=lambda: SimpleNamespace(hex="f" * 32))
    )
    first, second = (statistics("--federation", "kit", "--epsilon", 1) for _ in range(2))
    assert first == second and len(spent()) == 1
    status, _, logged = command("data", "--federation", "kit", "--epsilon", 1, "--image-size", 16)
    assert status == 2 and "binds a request to its terms" in logged


def test_sites_that_differ_get_plain_warnings(sites):
    for site, (level, side, classes) in {
        "a": (40, 8, "xy"),
        "b": (200, 64, "xy"),
        "c": (40, 8, "xxxxxxxxxy"),
    }.items():
        for number in range(200):
            path = Path(site + "-scans", classes[number % len(classes)], f"{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            shape = (side, side, 3) if site == "b" else (side, side)
            Image.fromarray(
                np.random.default_rng(number).integers(level, level + 40, shape, np.uint8)
            ).save(path)
        sites.point(site, Path(site + "-scans"))
    status, printed, logged = command("data", "--federation", "kit", "--out", "out")
    assert status == 0 and "64 × 64" in printed and "180 (90%)" in printed
    for words in (
        "are much darker than those of b",
        "much smaller than those of b",
        "in colour at b",
        "differ in their classes",
    ):
        assert words in logged and words in page_text("out/data.html")
