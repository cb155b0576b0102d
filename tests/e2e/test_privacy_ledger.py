"""What a site with a privacy limit admits, reserves and charges, against another accountant."""

import json
import math
import re
from pathlib import Path

import dp_accounting
import pytest
from hostile import Operator, weights_for, write_site
from samples import command, metrics

import fl_sim
from fl_sim.runs.folder import RunFolder
from fl_sim.site.state import SiteState
from fl_sim.studies.sweep.run import _announce_spending

pytestmark = pytest.mark.usefixtures("seeded_noise")
HEAD = {"method": "closed-form", "epsilon": 3, "image_size": 8, "min_samples": 1}
PROBE = HEAD | {"method": "fedavg", "batch_size": 256}


def ledger(site="a"):
    return json.loads(Path(site, "ledger.json").read_text())


def status(site="a"):
    return command("status", site)[1]


def spent(site="a"):
    return float(re.search(r"privacy spent: epsilon (\S+)", status(site))[1])


def run_id(out):
    return RunFolder(Path(out)).read_plan().job.run_id


def by_googles_renyi_accountant(stored, split):
    accountant = dp_accounting.rdp.RdpAccountant([stored["order"]])
    for release in stored["sizes"]:
        accountant.compose(dp_accounting.GaussianDpEvent(release["sizes"]["noise"]))
    for run in stored["runs"].values():
        for one in run["mechanisms"] if split == "train" else run["scores"].get(split, ()):
            event = dp_accounting.GaussianDpEvent(one["noise"])
            accountant.compose(
                dp_accounting.PoissonSampledDpEvent(one["rate"], event), one["steps"]
            )
    return accountant.get_epsilon(1e-5)


def filtered_total(site="a"):
    state = SiteState(Path(site))
    split = json.loads(state.split_file.read_text())["id"]
    theirs = max(by_googles_renyi_accountant(ledger(site), one) for one in ("train", "val", "test"))
    assert state.read_ledger().spent(8, split) == pytest.approx((theirs, 1e-5))
    return theirs


def test_a_budget_of_eight_admits_four_runs_at_three_and_then_only_what_is_left(sites):
    sites.restrict("a", epsilon=8)
    for number in range(4):
        assert sites.train(**HEAD, out=f"run{number}")["status"] == "completed"
    assert filtered_total() == pytest.approx(7.22, abs=0.01)
    assert "privacy spent: epsilon 7.22 of 8, delta 1e-05, for each image" in status()
    before = ledger()
    with pytest.raises(fl_sim.InputError, match=r"2.54 is left, and this run asks 3"):
        sites.train(**HEAD, out="fifth")
    command("clean", "a", "--yes")
    assert ledger() == before
    sites.train(**HEAD | {"epsilon": 2.54}, out="fifth")
    assert 7.98 < filtered_total() <= 8


@pytest.mark.long
def test_it_admits_one_run_of_eight_with_its_sizes_and_nothing_after_it(sites):
    sites.restrict("a", epsilon=8)
    with pytest.raises(fl_sim.InputError, match=r"8 is left, and this run asks 8.1"):
        sites.train(**HEAD | {"epsilon": 8.1})
    sites.prepare(**HEAD | {"epsilon": 8})  # as a command that is interrupted, and then repeated
    assert sites.train(**HEAD | {"epsilon": 8})["privacy"]["epsilon"] == pytest.approx(8, abs=1e-4)
    (account,), (sizes,) = ledger()["runs"].values(), ledger()["sizes"]
    for (one,) in (account["mechanisms"], *account["scores"].values()):
        accountant = dp_accounting.pld.PLDAccountant()
        for noise in (one["noise"], sizes["sizes"]["noise"]):
            accountant.compose(dp_accounting.GaussianDpEvent(noise))
        assert accountant.get_epsilon(1e-5) == pytest.approx(8, abs=0.001)
    assert "privacy spent: epsilon 8 of 8, delta 1e-05" in status()
    with pytest.raises(fl_sim.InputError, match=r" 0 is left"):
        sites.train(**HEAD | {"epsilon": 0.01}, out="next")


def test_sampled_gradients_add_up_as_in_the_other_accountant_too():
    operator = Operator(write_site("scans"), epsilon=8)
    for _ in range(3):
        job = operator.join(noise=1.6, batch_size=4, epsilon=3)
        assert operator.ask("train", job, weights_for(job))[1]
        operator.ask("finish", job)
    (mechanism,) = next(iter(ledger()["runs"].values()))["mechanisms"]
    assert mechanism["rate"] == 1 / math.ceil(ledger()["sizes"][0]["sizes"]["train"] / 4)
    assert spent() == pytest.approx(filtered_total(), abs=0.005)


def test_the_plain_sum_is_shown_where_it_is_smaller(sites):
    sites.restrict("a", epsilon=8)
    for out in ("first", "second"):
        sites.train(**HEAD | {"epsilon": 1}, out=out)
    assert "privacy spent: epsilon 2 of 8, delta 2e-05" in status()


def test_a_site_is_charged_only_for_the_rounds_in_which_it_trains(sites):
    sites.restrict("a", epsilon=8)
    privacy = sites.train(**PROBE, rounds=6, fraction=0.34, seed=1)["privacy"]["clients"]["a"]
    trained = sum("a" in record["trained"] for record in metrics("run"))
    (account,) = ledger()["runs"].values()
    (mechanism,) = account["mechanisms"]
    assert 0 < trained == mechanism["steps"] < 6 and [mechanism] == privacy["mechanisms"]
    # One release at epsilon 3 has noise 1.3906, and the sizes take a twentieth of it.
    assert mechanism["noise"] == pytest.approx(1.3906 * math.sqrt(trained / 0.95), rel=0.005)


def interrupt(_):
    raise KeyboardInterrupt


def test_an_unfinished_run_holds_its_whole_cost_so_that_it_can_always_finish(sites):
    sites.restrict("a", epsilon=8)
    given = PROBE | {"epsilon": 6, "rounds": 4}
    with pytest.raises(KeyboardInterrupt):
        sites.train(**given, on_round=interrupt)
    assert spent() < 4 and "reserved for 1 unfinished run" in status()
    with pytest.raises(fl_sim.InputError, match=f"unfinished run {run_id('run')} has reserved"):
        sites.train(**HEAD | {"epsilon": 5}, out="other")
    assert not sites.train(**given)["left_out"]
    assert "reserved" not in status()


@pytest.mark.parametrize("way", ["stop", "clean"])
@pytest.mark.long
def test_ending_a_run_on_the_site_frees_what_it_has_not_used(sites, way):
    sites.restrict("a", epsilon=8)
    given = PROBE | {"epsilon": 6, "rounds": 4}
    with pytest.raises(KeyboardInterrupt):
        sites.train(**given, on_round=interrupt)
    if way == "stop":
        assert command("stop", "a", "--run", "zz")[0] == 2
        assert command("stop", "a", "--run", run_id("run")[:8])[0] == 0
    else:
        sites.train(**HEAD | {"epsilon": 1}, out="later")
        command("clean", "a", "--yes")
    assert re.search(f"{run_id('run')} +1 +ended", status())
    assert sites.train(**HEAD | {"epsilon": 5}, out="other")["status"] == "completed"
    assert "this run has ended" in sites.train(**given)["left_out"][0]["reason"]


def test_a_run_that_one_site_cannot_reserve_spends_nothing_on_any(sites):
    for site, limit in (("a", 8), ("b", 4)):
        sites.restrict(site, epsilon=limit)
    early, late = (sites.prepare(**HEAD, out=out) for out in ("early", "late"))
    sites.play(early)
    before = spent("a")
    with pytest.raises(fl_sim.InputError, match=r"site 'b' cannot take part: .* this run asks 3"):
        sites.play(late)
    assert (spent("a"), "reserved" in status("a")) == (before, False)
    assert sites.train(**HEAD | {"epsilon": 1}, out="late")["status"] == "completed"


def test_a_run_that_fails_in_its_first_round_resumes_without_paying_again(sites, monkeypatch):
    sites.restrict("a", epsilon=3)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("fl_sim.server.round.with_retained_rounds", lambda *_: interrupt(None))
        sites.train(**HEAD)
    assert sites.train(**HEAD)["clients_scored"] == 3
    assert (len(ledger()["runs"]), spent()) == (1, 3)


def test_a_run_that_diverges_gives_back_the_rest(sites):
    for site in "abc":
        sites.restrict(site, epsilon=8)
    with pytest.raises(fl_sim.RunError, match="diverged"):
        sites.train(**PROBE | {"lr": 1e38, "clip": 1e4, "optimizer": "sgd", "rounds": 4})
    assert 0 < spent() < 2 and "reserved" not in status()


def test_no_round_is_paid_for_that_the_run_did_not_reserve():
    operator = Operator(write_site("scans"), epsilon=8)
    job = operator.join(rounds=2)
    replies = [operator.ask("train", job, weights_for(job, seed=seed)) for seed in (0, 1, 0, 2)]
    assert [bool(upload) for _, upload in replies] == [True, True, True, False]
    assert "used all that it reserved" in replies[3][0]["error"]
    weak = operator.join(noise=0.3)
    assert "over the 2 that it declares" in operator.ask("reserve", weak)[0]["error"]


def test_a_failure_of_the_machine_costs_nothing_more_and_any_other_uses_up_its_charge(monkeypatch):
    def failing(error):
        def store(*_):
            raise error

        with monkeypatch.context() as patch:
            patch.setattr("fl_sim.site.stored_replies._store", store)
            assert operator.ask("train", job, weights_for(job))[0]["error"]
        return len(ledger()["runs"][job.run_id]["releases"])

    operator = Operator(write_site("scans"), epsilon=8)
    job = operator.join(rounds=3)
    errors = [MemoryError(), MemoryError(), ValueError(), ValueError()]
    assert [failing(error) for error in errors] == [1, 1, 1, 2]


def test_sizes_are_noised_once_and_again_only_when_the_data_has_changed():
    def sizes(**given):
        return operator.ask("join", operator.draft(**given))[0]["survey"]["sizes"]

    operator = Operator(data := write_site("scans"), epsilon=8)
    first = sizes(epsilon=3)
    assert first["noise"] == pytest.approx(1.3906 / math.sqrt(0.05), rel=1e-4)
    assert spent() == pytest.approx(0.57, abs=0.01)
    operator.start(data, epsilon=8)
    assert sizes(epsilon=3, test_fraction=0.5, seed=1) == first
    data.write_text(data.read_text().rpartition("p38-0")[0])
    assert sizes(epsilon=3) == first  # until the site starts again
    operator.start(data, epsilon=8)
    assert sizes(epsilon=3) != first and len(ledger()["sizes"]) == 2


def test_the_noise_on_sizes_has_its_stated_deviation_and_sizes_from_a_tiny_epsilon_are_replaced():
    operator, draws = Operator(write_site("scans", 400), epsilon=8), []
    for _ in range(40):
        for file in ("a/ledger.json", "a/sent.jsonl"):
            Path(file).unlink(missing_ok=True)
        sizes = operator.ask("join", operator.draft(epsilon=3))[0]["survey"]["sizes"]
        draws.append(sizes["train"] + sizes["val"] + sizes["test"])
    deviation = math.sqrt(sum((one - 400) ** 2 for one in draws) / len(draws))
    assert deviation == pytest.approx(math.sqrt(3) * sizes["noise"], rel=0.3)
    for file in ("a/ledger.json", "a/sent.jsonl"):
        Path(file).unlink()
    noises = [operator.join(epsilon=epsilon).sizes["a"].noise for epsilon in (0.1, 3, 1)]
    assert noises[0] > 100 and noises[1] == noises[2] == sizes["noise"]


def test_several_runs_say_what_they_will_spend_and_do_not_start_if_a_site_cannot_afford_it(
    sites, caplog
):
    caplog.set_level("INFO", "fl_sim")
    sites.restrict("b", epsilon=8)
    runs = [sites.prepare(**HEAD, out=f"run{number}") for number in range(5)]
    with pytest.raises(fl_sim.InputError, match=r"5 runs would bring the site 'b' to .* of 8.05"):
        _announce_spending(runs)
    _announce_spending(runs[:4])
    assert "they will bring b to at most 7.07 of its 8" in caplog.text
    assert "noise moves each validation accuracy by about" in caplog.text
    for prepared in runs[:4]:
        sites.play(prepared)
    assert filtered_total("b") == pytest.approx(7.07, abs=0.005)
