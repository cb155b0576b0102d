import re
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from samples import ROOT, TINY, command, flags, outcome, prepare, shared

import fl_sim
from fl_sim.aggregation.registry import AGGREGATORS
from fl_sim.runs.folder import RunFolder

# CI takes one rule with a state and one that sorts.
RULES = [
    pytest.param(name, marks=() if name in ("fedadam", "median") else pytest.mark.slow)
    for name in AGGREGATORS
    if name != "mean"
]


@pytest.mark.parametrize("aggregator", RULES)
@pytest.mark.long
def test_every_rule_combines_with_every_method(each_method, aggregator):
    settings = each_method | {"aggregator": aggregator, "rounds": 1}
    if settings["method"] == "fedamp":
        with pytest.raises(fl_sim.InputError, match="aggregator of its own"):
            fl_sim.run(**settings)
        return
    summary = fl_sim.run(**settings)
    assert (summary["status"], summary["left_out"]) == ("completed", [])
    assert set(shared("run")) == set(prepare(settings).initial)


@pytest.mark.parametrize("aggregator", ["fedadam", "fedavgm"])
@pytest.mark.long
def test_a_rules_state_is_committed_and_goes_back_with_the_round(tiny, aggregator):
    settings = tiny | {"aggregator": aggregator, "method": "faulty:Poisoned", "eval_every": 3}
    settings["method_args"] = "round=4"
    with pytest.raises(fl_sim.RunError, match="Round 3 is the last good one"):
        fl_sim.run(**settings | {"rounds": 6})
    for rounds in (1, 2, 3):
        fl_sim.run(**settings | {"rounds": rounds, "out": "stepwise"})
    states = [RunFolder(Path(out)).read_state().stored_tensors() for out in ("run", "stepwise")]
    assert len(states[0]) > len(shared("stepwise"))
    np.testing.assert_equal(*states)


@pytest.mark.parametrize(
    "change", [{"aggregator": "fedyogi"}, {"aggregator": "median"}, {"method": "scaffold"}]
)
@pytest.mark.long
def test_real_sites_give_the_simulations_bits_under_a_rule(sites, change):
    sites.train(**change, rounds=3)
    fl_sim.run(**TINY | change | {"rounds": 3}, data="data", partition="domain", out="simulated")
    assert outcome("run", states=False) == outcome("simulated", states=False)


def test_the_manuals_own_aggregator_runs_and_an_edit_to_it_does_not_resume(tiny, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/aggregators.md").read_text(), re.S)
    (source,) = (block for block in blocks if "class Clipped" in block)
    assert len(source.splitlines()) < 25
    Path("clipped.py").write_text(source)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "clipped", raising=False)
    words = ["run", *flags(tiny | {"rounds": 1}), "--aggregator", "clipped:Clipped"]
    assert command(*words, "--aggregator-args", "bound=0.01")[0] == 0
    start = prepare(tiny).initial
    moved = np.sqrt(sum(np.square(t.numpy() - start[k]).sum() for k, t in shared("run").items()))
    assert 0.003 < moved <= 0.01001

    assert command(*words, "--aggregator-args", "bound=1e9", "--out", "loose")[0] == 0
    fl_sim.run(**tiny | {"rounds": 1, "out": "mean"})
    for name, tensor in shared("mean").items():
        np.testing.assert_allclose(shared("loose")[name], tensor, atol=1e-6)
    Path("clipped.py").write_text(source.replace("min(1", "min(2"))
    del sys.modules["clipped"]
    assert (
        "the aggregator clipped:Clipped has changed"
        in command(*words, "--aggregator-args", "bound=0.01")[2]
    )


@dataclass(frozen=True)
class Broken(fl_sim.Aggregator):
    fault: str

    def update(self, state, shared, uploads):
        mean = uploads.mean()
        return {
            "pair": mean,
            "names": (state, {}),
            "shape": (state, {name: tensor.ravel() for name, tensor in mean.items()}),
            "state": ({"note": "text"}, mean),
            "nan": (state, {name: tensor * np.nan for name, tensor in mean.items()}),
        }[self.fault]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("pair", "must return the pair"),
        ("names", "each shared tensor"),
        ("shape", "in its shape"),
        ("state", "arrays of numbers"),
        ("nan", "NaN"),
        ("raise", "KeyError"),
    ],
)
def test_a_broken_rule_is_named_and_commits_nothing(tiny, fault, cause):
    with pytest.raises(fl_sim.RunError, match=f"the aggregator Broken .*{cause}"):
        fl_sim.run(**tiny, aggregator=Broken, aggregator_args={"fault": fault})
    assert RunFolder(Path("run")).read_state().round == 0


class Misspelt(fl_sim.Aggregator):
    def aggregate(self, state, shared, uploads):
        return state, shared


def test_a_rule_with_no_update_is_refused(tiny):
    with pytest.raises(fl_sim.InputError, match="defines no `update`"):
        fl_sim.run(**tiny, aggregator=Misspelt)
