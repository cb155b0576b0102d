"""Rules that end a run early, or choose the round whose models it reports."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from samples import command, flags, metrics, shared

import fl_sim
from fl_sim.runs.folder import RunFolder
from fl_sim.server import stopping


def exported(out):
    assert command("export", out, "--client", "c01", "--out", f"{out}-model")[0] == 0
    return load_file(f"{out}-model/model.safetensors")


def test_a_rule_ends_a_run_and_pins_the_round_that_it_reports(tiny, monkeypatch):
    expected = fl_sim.run(**tiny | {"out": "two"})
    monkeypatch.setattr(
        stopping, "STOPPING_RULES", [*stopping.STOPPING_RULES, lambda s: s.round == 4]
    )
    monkeypatch.setitem(
        stopping.RETENTION_RULES,
        stopping.CHOSEN,
        lambda before, after: (
            after.retain() if after.round <= 2 else before.checkpoint.retained["chosen"]
        ),
    )
    for _ in range(2):
        summary = fl_sim.run(**tiny | {"rounds": 9})
        assert [summary[key] for key in ("rounds", "reported_round", "stopped_early")] == [
            4,
            2,
            True,
        ]
        assert (summary["clients"], len(metrics("run"))) == (expected["clients"], 4)
    np.testing.assert_equal(exported("run"), exported("two"))
    assert all(tensor.equal(shared("two")[name]) for name, tensor in shared("run").items())


@pytest.mark.parametrize("score", ["accuracy", "balanced-accuracy", "auc", "loss"])
@pytest.mark.long
def test_patience_stops_on_validation_and_reports_and_exports_the_best_round(tiny, score):
    settings = tiny | {"select_by": score, "val_fraction": 0.2, "lr": 0.03, "rounds": 30}
    summary = fl_sim.run(**settings, patience=2)
    seen = [record.get("val_score", record["val_accuracy"]) for record in metrics("run")]
    best = 1 + int(np.argmin(seen) if score == "loss" else np.argmax(seen))
    assert (summary["reported_round"], summary["rounds"], summary["stopped_early"]) == (
        best,
        best + 2,
        True,
    )
    expected = fl_sim.run(**settings | {"rounds": best, "out": "short"})
    for key in ("clients", "overall", "val_score"):
        assert summary[key] == expected[key]
    np.testing.assert_equal(exported("run"), exported("short"))


@pytest.mark.long
def test_a_run_with_patience_goes_on_from_its_newest_round_and_not_from_its_best(tiny):
    settings = tiny | {"select_by": "loss", "lr": 0.03, "patience": 3}
    whole = fl_sim.run(**settings | {"rounds": 30, "out": "whole"})
    for rounds in (*range(1, whole["rounds"]), 30):
        summary = fl_sim.run(**settings | {"rounds": rounds})
    assert summary | {"seconds": 0} == whole | {"seconds": 0}
    np.testing.assert_equal(exported("run"), exported("whole"))


def test_a_search_reads_the_score_that_select_by_names(tiny):
    Path("grid.toml").write_text("[grid]\n[search]\nmethod-args.scale = [1, 2]")
    command("sweep", "grid.toml", *flags(tiny), "--select-by", "loss")
    for path, value in zip(
        sorted(Path("run/cells").glob("*/summary.json")), (0.9, 0.2), strict=True
    ):
        path.write_text(
            json.dumps(json.loads(path.read_text()) | {"val_score": value, "val_accuracy": value})
        )
    command("report", "run")
    assert "| scale=2 | 0.200 | yes |" in Path("run/table.md").read_text()


def test_going_back_from_a_divergence_keeps_the_best_round(tiny):
    given = {"method": "faulty:Poisoned", "method_args": "round=3", "eval_every": 2, "patience": 9}
    with pytest.raises(fl_sim.RunError, match="Round 2 is the last good one"):
        fl_sim.run(**tiny | given | {"rounds": 6})
    assert RunFolder(Path("run")).read_state().checkpoint.retained["chosen"].round == 2
    assert fl_sim.run(**tiny | given)["reported_round"] == 2
