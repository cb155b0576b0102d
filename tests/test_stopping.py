"""Rules that end a run early, or choose the round whose models it reports."""

import numpy as np
from safetensors.numpy import load_file
from samples import command, metrics, shared

import fl_sim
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
        stopping.PINNING_RULES,
        stopping.CHOSEN,
        lambda before, after: (
            stopping.pin(after) if after.round <= 2 else before.checkpoint.pins["chosen"]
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
