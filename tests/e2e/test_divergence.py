"""Updates that are outliers, and runs whose numbers stop being finite."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from faulty import Scaled
from samples import command, doubts, flags, metrics, outcome

import fl_sim

SCALED = {"method": "faulty:Scaled", "clients": 4, "partition": "iid", "rounds": 4}


def named(text):
    return set(re.findall(r"\bc0\d\b", text))


@pytest.mark.report
@pytest.mark.parametrize(("factor", "first"), [(1e4, 1), (1e4, 3), (1e30, 1), (1e30, 3)])
@pytest.mark.long
def test_a_huge_update_is_left_out_and_its_client_alone_is_named(tiny, factor, first):
    settings = tiny | SCALED | {"eval_every": 3, "rounds": 3}
    status, _, errors = command(
        "run", *flags(settings), "--method-args", f"{factor=},round={first}"
    )
    assert (status, named(errors)) == (0, {"c01"})
    (warning,) = doubts(outcome("run")["summary"])
    assert (named(warning), "is an outlier" in warning) == ({"c01"}, True)
    assert Path("run/report.html").read_text().partition("</h1>")[2].count(warning) == 1
    assert [len(record["trained"]) for record in metrics("run")] == [4] * (first - 1) + [3] * (
        4 - first
    )
    if first == 3:
        absent = {"method": "faulty:Faulty", "method_args": "round=3", "out": "absent"}
        fl_sim.run(**settings | absent)
        assert outcome("run")["tensors"] == outcome("absent")["tensors"]


@pytest.mark.parametrize(("clients", "bad"), [(2, "c01"), (5, "c01+c03")])
def test_the_others_are_not_blamed_among_few_clients_or_several_bad_ones(tiny, clients, bad):
    arguments = {"factor": 1e4, "clients": bad}
    summary = fl_sim.run(**tiny | SCALED | {"clients": clients}, method_args=arguments)
    assert named(str(doubts(summary))) == set(bad.split("+"))


def test_an_update_that_is_only_suspect_is_counted_and_named(tiny):
    summary = fl_sim.run(**tiny | SCALED | {"rounds": 1}, method_args="factor=30")
    assert (summary["left_out"], named(str(doubts(summary)))) == ([], {"c01"})


def test_a_client_that_is_honestly_much_larger_is_not_suspected(tiny):
    rows = [f"{i},{'big' if i > 7 else 'ab'[i % 2]}\n" for i in range(96)]
    Path("split.csv").write_text("index,client\n" + "".join(rows))
    uneven = {"partition": "split.csv", "min_samples": 2, "batch_size": 3, "lr": 1e-4}
    assert doubts(fl_sim.run(**tiny | uneven, method="fedavg")) == []


@pytest.mark.parametrize(
    ("change", "blamed"), [({"fraction": 0.25}, 1), ({"clients": 3}, 0)], ids=["alone", "all"]
)
def test_a_huge_update_with_no_sound_peer_stops_the_run_before_it_is_committed(
    tiny, change, blamed
):
    arguments = "factor=1e5,round=3,clients=c00+c01+c02+c03"
    status, _, errors = command("run", *flags(tiny | SCALED | change), "--method-args", arguments)
    assert (status, len(metrics("run")), len(named(errors))) == (1, 2, blamed)
    assert "same command" not in errors


@pytest.mark.parametrize(("poisoned", "good"), [(2, 1), (3, 2), (4, 3), (5, 4)])
@pytest.mark.long
def test_a_diverged_run_goes_back_to_its_last_good_round_and_can_end_there(tiny, poisoned, good):
    given = {"method": "faulty:Poisoned", "method_args": f"round={poisoned}", "eval_every": 3}
    words = ["run", *flags(tiny | given), "--rounds", 6]
    status, _, errors = command(*words)
    assert (status, len(metrics("run")), named(errors)) == (1, good, set())
    assert "diverged" in errors
    assert "same command" not in errors
    assert json.loads(Path("run/summary.json").read_text())["rounds"] == good

    assert command(*words, *errors.partition("add: ")[2].split())[0] == 0
    fl_sim.run(**tiny | given | {"rounds": good, "out": "short"})
    assert outcome("run") == outcome("short")
    assert [path.name for path in Path("run").glob("checkpoint*")] == ["checkpoint.safetensors"]


def test_a_loss_that_has_grown_but_stays_finite_is_called_divergence(tiny):
    summary = fl_sim.run(**tiny | {"lr": 3, "rounds": 4, "batch_size": 100}, method="fedavg")
    assert any("the run has diverged" in warning for warning in summary["warnings"])


def test_a_divergence_in_the_last_step_of_the_server_is_a_warning(tiny):
    summary = fl_sim.run(
        **tiny | {"rounds": 1}, method="fedavg", aggregator="fedavgm", aggregator_args="lr=1e4"
    )
    assert any("the model has diverged" in warning for warning in summary["warnings"])


@dataclass(frozen=True)
class Uneven(Scaled):
    def plan_phases(self, model, run):
        everything = list(model.state_dict())
        return [
            fl_sim.Phase("a", 1, sends=lambda c: iter(["norm.bias"] if c == "c00" else everything))
        ]


def test_a_huge_update_is_left_out_when_clients_send_different_tensors(tiny):
    given = {"method": Uneven, "method_args": "factor=1e6", "aggregator": "median"}
    summary = fl_sim.run(**tiny | SCALED | given)
    assert [entry["client"] for entry in summary["left_out"]] == ["c01"]
    assert "get the mean, and not median" in summary["warnings"][0]
