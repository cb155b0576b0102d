"""The server's rules, against Flower's strategies and against formulas worked by hand."""

import re
import sys
import tracemalloc
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from samples import A2XP_ARGS, ROOT, TINY, TINY_RESNET, command, flags, outcome, prepare, shared

import fl_sim
from fl_sim.aggregation.registry import AGGREGATORS
from fl_sim.aggregation.uploads import Uploads
from fl_sim.engines.inline import InlineGrid
from fl_sim.protocol.messages import detached_message
from fl_sim.runs.folder import RunFolder

SHAPES = {"matrix": (3, 2), "row": (4,), "one": (1,)}


def draw(rng):
    return {name: rng.normal(size=shape).astype("f4") for name, shape in SHAPES.items()}


def uploads_of(tensors, sent, weights):
    return Uploads(tensors, weights, sent.get, population=len(sent))


def record(tensors):
    return ArrayRecord({name: Array(tensor) for name, tensor in tensors.items()})


@pytest.mark.parametrize("clients", [5, 6, 11])
@pytest.mark.parametrize(
    ("name", "arguments", "reference"),
    [
        ("mean", {}, lambda _: flower.FedAvg()),
        ("median", {}, lambda _: flower.FedMedian()),
        ("trimmed-mean", {}, lambda _: flower.FedTrimmedAvg()),
        ("trimmed-mean", {"trim": 0.4}, lambda _: flower.FedTrimmedAvg(beta=0.4)),
        (
            "fedavgm",
            {"lr": 0.7},
            lambda _: flower.FedAvgM(server_learning_rate=0.7, server_momentum=0.9),
        ),
        ("fedyogi", {}, lambda _: flower.FedYogi()),
        # Flower scales the rate by a bias correction that the paper lacks, so that is undone.
        (
            "fedadam",
            {},
            lambda n: flower.FedAdam(
                eta=0.01 * (1 - 0.9 ** (n + 1)) / (1 - 0.99 ** (n + 1)) ** 0.5, tau=1e-3
            ),
        ),
    ],
)
def test_a_rule_agrees_with_flowers_strategy_of_the_same_name(name, arguments, reference, clients):
    rng, rule, theirs = np.random.default_rng(clients), AGGREGATORS[name](**arguments), reference(1)
    ours = draw(rng)
    state, arrays = rule.init(ours), record(ours)
    theirs.fraction_train = 0  # so that configuring notes the weights, and samples no node
    for number in (1, 2, 3, 4):
        sent = {f"c{i:02}": {k: v + ours[k] for k, v in draw(rng).items()} for i in range(clients)}
        weights = {client: int(rng.integers(1, 100)) for client in sent}
        contents = [
            RecordDict({"arrays": record(sent[c]), "metrics": MetricRecord({"num-examples": n})})
            for c, n in weights.items()
        ]
        if name == "fedadam":
            theirs.eta = reference(number).eta
        theirs.configure_train(number, arrays, ConfigRecord(), InlineGrid())
        replies = [detached_message(content, 2, "train", 60) for content in contents]
        arrays, _ = theirs.aggregate_train(number, replies)
        state, ours = rule.update(state, ours, uploads_of(ours, sent, weights))
        for key, tensor in ours.items():
            np.testing.assert_allclose(tensor, arrays[key].numpy(), atol=1e-5)


def test_fedadam_equals_the_papers_formula_worked_by_hand():
    rule, w = AGGREGATORS["fedadam"](lr=0.1, beta1=0.5, beta2=0.75, tau=1), {"w": np.ones(1, "f4")}
    state, seen = rule.init(w), []
    for changes in ((1, 5), (-6, 2)):  # their weighted means are 4 and 0
        sent = {
            client: {"w": w["w"] + change} for client, change in zip("ab", changes, strict=True)
        }
        state, w = rule.update(state, w, uploads_of(w, sent, {"a": 1, "b": 3}))
        seen.append(w["w"].item())
    first = 1 + 0.1 * 2 / (2 + 1)  # m = 2 and u = 4; then m = 1 and u = 3
    assert seen == pytest.approx([first, first + 0.1 / (3**0.5 + 1)])


@pytest.mark.parametrize("clients", [1, 8, 9, 21])
def test_the_streaming_mean_is_numpys_in_any_order_of_arrival(clients):
    rng = np.random.default_rng(clients)
    sent = {f"c{number:02}": draw(rng) for number in range(clients)}
    weights = {name: int(rng.integers(1, 100)) for name in sent}
    means = uploads_of(draw(rng), sent, weights).mean()
    backwards = uploads_of(draw(rng), sent, dict(reversed(weights.items()))).mean()
    for key, mean in means.items():
        expected = np.average([one[key] for one in sent.values()], 0, list(weights.values()))
        np.testing.assert_allclose(mean, expected, atol=1e-6)
        assert (mean.dtype, mean.tobytes()) == (np.float32, backwards[key].tobytes())


@pytest.mark.parametrize(("name", "most"), [("mean", 1.2), ("fedadam", 1.2), ("median", 2)])
def test_memory_does_not_grow_with_the_clients(name, most, monkeypatch):
    """The median's does, once the clients' copies of one tensor no longer fit in a group."""
    monkeypatch.setattr("fl_sim.aggregation.uploads._STACK_BYTES", 2**22)
    tensors, rule = {f"w{i}": np.zeros(2**13, "f4") for i in range(32)}, AGGREGATORS[name]()

    def peak(clients):
        weights = dict.fromkeys(map(str, range(clients)), 1)
        uploads = Uploads(
            tensors, weights, lambda _: {k: v + 1 for k, v in tensors.items()}, clients
        )
        tracemalloc.start()
        try:
            rule.update(rule.init(tensors), tensors, uploads)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(100) < most * peak(20)


@pytest.mark.parametrize("aggregator", [name for name in AGGREGATORS if name != "mean"])
@pytest.mark.long
def test_every_rule_combines_with_every_method(each_method, aggregator):
    settings = each_method | {"aggregator": aggregator, "rounds": 1}
    summary = fl_sim.run(**settings)
    assert (summary["status"], summary["left_out"]) == ("completed", [])
    assert set(shared("run")) == set(prepare(settings).initial)


@pytest.mark.parametrize("aggregator", ["fedadam", "median"])
def test_a2xps_experts_are_taken_as_they_come_whatever_the_rule(tiny_a2xp, aggregator, traffic):
    fl_sim.run(**tiny_a2xp | {"method_args": A2XP_ARGS}, aggregator=aggregator)
    sent = {
        k: v
        for one in traffic
        if one.phase == "experts"
        for up in one.up.values()
        for k, v in up.items()
    }
    assert len(sent) == 3
    np.testing.assert_equal({name: shared("run")[name].numpy() for name in sent}, sent)


def test_an_optimizer_moves_parameters_and_leaves_buffers_to_the_mean(tiny):
    settings = tiny | TINY_RESNET | {"method": "fedavg", "rounds": 1}
    fl_sim.run(**settings | {"out": "mean"})
    fl_sim.run(**settings, aggregator="fedavgm", aggregator_args="lr=3")
    start = prepare(settings).initial
    for name, mean in shared("mean").items():
        expected = mean if "running" in name else start[name] + 3 * (mean.numpy() - start[name])
        np.testing.assert_allclose(shared("run")[name], expected, atol=1e-6)


def test_the_median_learns_digits_beside_a_reversed_client_and_the_mean_does_not():
    settings = TINY | {"partition": "iid", "clients": 5, "rounds": 8, "eval_every": 8, "lr": 0.003}
    settings |= {"model_args": {"embed_dim": 32, "depth": 1}, "batch_size": 16}
    settings |= {"method": "faulty:Scaled", "method_args": "factor=-4,head=false"}
    accuracy = {
        name: fl_sim.run(**settings, aggregator=name)["accuracy_mean"]
        for name in ("mean", "median")
    }
    assert accuracy["median"] > 70 > 35 > accuracy["mean"]


@pytest.mark.parametrize("aggregator", ["fedadam", "fedavgm"])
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
def test_real_sites_give_the_simulations_bits_under_a_rule(sites, change):
    sites.train(**change, rounds=3)
    fl_sim.run(**TINY | change | {"rounds": 3}, data="data", partition="domain", out="simulated")
    assert outcome("run", states=False) == outcome("simulated", states=False)


def test_the_manuals_own_aggregator_runs_and_an_edit_to_it_does_not_resume(tiny, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/aggregators.md").read_text(), re.S)
    (source,) = (block for block in blocks if "fl_sim.Aggregator" in block)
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


def test_a_robust_rule_with_too_few_clients_says_that_it_guards_nothing(tiny):
    assert "drops none of 3" in fl_sim.run(**tiny, aggregator="trimmed-mean")["warnings"][0]


class Misspelt(fl_sim.Aggregator):
    def aggregate(self, state, shared, uploads):
        return state, shared


def test_a_rule_with_no_update_is_refused(tiny):
    with pytest.raises(fl_sim.InputError, match="defines no `update`"):
        fl_sim.run(**tiny, aggregator=Misspelt)
