"""What release 0.2.0 stored still opens, exports and resumes."""

import json
import shutil
import zipfile
from pathlib import Path

import dp_accounting
import numpy as np
import pytest
from hostile import Operator, weights_for
from local_sites import LocalSites
from safetensors.numpy import load_file
from samples import ROOT, command, metrics, page_text, read_csv, write_domains

import fl_sim
from fl_sim.protocol.plan import Job
from fl_sim.settings.files import read_settings
from fl_sim.site.outgoing_gate import FIXED_ERROR
from fl_sim.site.policy import read_policy
from fl_sim.site.state import SiteState

STORED = ROOT / "tests/fixtures/format-2"


@pytest.fixture(autouse=True)
def stored(tmp_path, in_scratch_folder):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    zipfile.ZipFile("scans.zip").extractall()
    for file in Path("kits").glob("*/state/site.json"):  # as starting the site here would
        file.write_text(file.read_text().replace("/example", str(tmp_path)))


def read(path):
    return json.loads(Path(path).read_text())


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def test_a_finished_run_keeps_its_figures_and_exports_the_same_model():
    assert command("report", "run")[0] == 0
    assert read("run/summary.json").items() >= read(STORED / "run/summary.json").items()
    evaluations = [read(root / "run/evaluation.json")["overall"] for root in (Path(), STORED)]
    assert evaluations[0]["accuracy"] == pytest.approx(evaluations[1]["accuracy"])
    words = ["--sensitivity", 90, "--positive", "ill", "--out", "again"]
    assert command("export", "run", *words)[0] == 0
    np.testing.assert_equal(weights("again"), weights("model"))
    assert fl_sim.load("again").threshold == pytest.approx(fl_sim.load("model").threshold)


def test_an_export_gives_the_releases_answers():
    expected = read_csv("predicted.csv")
    Path("now.csv").write_text(command("predict", "model", *(row["path"] for row in expected))[1])
    for old, new in zip(expected, read_csv("now.csv"), strict=True):
        assert new["label"] == old["label"]
        assert float(new["confidence"]) == pytest.approx(float(old["confidence"]), abs=1e-4)


def test_an_unfinished_private_run_ends_with_the_noise_that_it_began_with():
    summary = fl_sim.run(preset="private.toml", out="unfinished-private")
    assert metrics("unfinished-private")[:2] == metrics(STORED / "unfinished-private")
    for name, expected in read("undisturbed-private.json")["clients"].items():
        assert summary["clients"][name]["loss"] == pytest.approx(expected["loss"], abs=1e-4)
    planned = read("undisturbed-private.json")["privacy"]["epsilon"]
    assert summary["privacy"]["epsilon"] == pytest.approx(planned)


def test_a_comparison_keeps_its_winner_and_its_figures():
    assert command("report", "comparison")[0] == 0
    new, old = (read(root / "comparison/comparison.json") for root in (Path(), STORED))
    assert (new["winner"], new["learned"]) == (old["winner"], old["learned"])
    for name, candidate in old["candidates"].items():
        assert new["candidates"][name]["test"] == pytest.approx(candidate["test"])


def test_a_run_on_sites_keeps_its_figures():
    assert command("report", "run-on-sites")[0] == 0
    new, old = (read(root / "run-on-sites/summary.json") for root in (Path(), STORED))
    assert new.items() >= old.items()


def test_a_sites_state_keeps_its_key_its_pins_its_spending_and_its_model():
    status, output, _ = command("status", "kits/a")
    lines = Path("status.txt").read_text().splitlines()
    assert status == 0
    assert {lines[3], lines[4], *lines[-2:]} <= set(output.splitlines())
    run = read("site-model/model.json")["run"]
    assert command("export", "kits/a", "--run", run, "--out", "again")[0] == 0
    again, released = weights("again"), weights("site-model")
    assert again.keys() == released.keys()
    for name in released:  # frozen weights are drawn again, and another processor rounds otherwise
        np.testing.assert_allclose(again[name], released[name], rtol=1e-6)
    assert "with ε at most 3" in Path("again/model-card.md").read_text()


@pytest.fixture
def upgraded(monkeypatch, seeded_noise):
    """The stored sites, started under this release with their policy."""
    write_domains(Path("data"), "abc")
    sites = LocalSites(monkeypatch)
    for site in "abc":
        shutil.rmtree(site)
        Path("kits", site, "state").rename(site)
        own = {"data": str(Path(f"scans/{site}.csv").absolute())}
        SiteState(Path(site)).set_up(site, Path.cwd(), own, read_policy(Path("policy.toml")))
    return sites


def test_an_upgraded_site_says_that_its_scores_were_exact_and_asks_whose_state_it_has(upgraded):
    _, output, errors = command("status", "a")
    assert "sent under release 0.2.0 or earlier were exact, and no epsilon covers them" in output
    assert "--accept-state" in errors
    assert command("pin", "a", "--accept-state")[1] in Path("status.txt").read_text()
    assert command("status", "a")[1:] == (output, "")
    assert command("report", "a")[0] == 0
    assert "test scores exact" in " ".join(page_text("a/sent.html").split())


def test_an_unfinished_private_run_resumes_on_its_old_split_and_pays_no_round_twice(upgraded):
    run = read("unfinished-on-sites/run.json")["job"]["run_id"]
    old = load_file(f"a/runs/{run}/split.safetensors")["indices"].tolist()
    summary = upgraded.train(**read_settings("rounds.toml", Path()), out="unfinished-on-sites")
    assert (summary["rounds"], summary["left_out"]) == (3, [])
    assert load_file(f"a/runs/{run}/split.safetensors")["indices"].tolist() == old
    assert (summary["privacy"]["noised_scores"], summary["privacy"]["noised_sizes"]) == (
        list("abc"),
        [],
    )
    account = read("a/ledger.json")["runs"][run]
    assert account["mechanisms"] == [{"noise": 1.8451, "rate": 1 / 3, "steps": 18}]
    assert account["epsilon"] == pytest.approx(4, abs=0.01) and account["ended"]


@pytest.mark.parametrize("change", ["data", "terms"])
def test_an_unfinished_private_run_goes_on_only_with_its_data_and_its_terms(upgraded, change):
    job = Job.model_validate(read("unfinished-on-sites/run.json")["job"]).portable()
    data = Path("scans/a.csv").absolute()
    if change == "data":
        data.write_text("\n".join(data.read_text().splitlines()[:-1]))
    operator = Operator(data, epsilon=100)
    error = operator.ask("reserve", job)[0]["error"]
    if change == "data":
        assert error == FIXED_ERROR and "have changed since" in operator.log()[-1]["not_sent"]
    else:
        assert not error
        other = job.model_copy(update={"settings": job.settings.model_copy(update={"seed": 9})})
        assert "this run's have changed" in operator.ask("reserve", other)[0]["error"]


def test_the_releases_spending_counts_against_every_split_of_later_runs(upgraded):
    given = read_settings("head.toml", Path()) | {"min_samples": 1}
    assert upgraded.train(**given, out="later")["status"] == "completed"  # under the stored pins
    ledger = SiteState(Path("a")).read_ledger()
    *earlier, later = ledger.runs.values()
    accountant = dp_accounting.rdp.RdpAccountant([4])
    ledger.runs[list(ledger.runs)[-1]] = later.model_copy(update={"mechanisms": ()})
    training = [one for account in earlier for one in account.mechanisms]
    for one in (*training, *later.scores["test"], ledger.sizes[0].mechanism):
        event = dp_accounting.GaussianDpEvent(one.noise)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(one.rate, event), one.steps)
    assert ledger.spent(8, later.split)[0] == pytest.approx(accountant.get_epsilon(1e-5))


def test_a_run_that_finished_under_the_release_cannot_be_opened_again(upgraded):
    operator = Operator(Path("scans/a.csv").absolute(), epsilon=8)
    finished = read("run-on-sites/run.json")["job"]["run_id"]
    job = operator.begun(operator.draft(epsilon=1000), {}).model_copy(update={"run_id": finished})
    for kind in ("train", "evaluate"):
        assert (
            "this run has ended"
            in operator.ask(kind, job, weights_for(job), final=True)[0]["error"]
        )


def test_a_ledger_of_the_release_that_lacks_a_round_is_refused(upgraded):
    ledger = read("a/ledger.json")
    list(ledger["runs"].values())[-1]["releases"].pop()
    Path("a/ledger.json").write_text(json.dumps(ledger))
    assert "is older than the log" in command("status", "a")[2]


def test_its_model_is_evaluated_and_its_run_is_updated():
    settings = read_settings("run.toml", Path.cwd())
    plan = Path("run/run.json")
    plan.write_text(plan.read_text().replace("/example", str(Path.cwd())))
    numbers = fl_sim.evaluate("model", data=settings["data"], report=False)
    on_card = read("model/model.json")["operating_point"]["test"]
    assert numbers["checked"]
    assert numbers["positive"]["sensitivity"][0] == pytest.approx(on_card["sensitivity"][0])
    summary = fl_sim.run(init_from="run", seed=5, engine="inline", out="updated")
    assert not any("not known" in text for text in summary["warnings"])
