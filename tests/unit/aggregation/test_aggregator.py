import tracemalloc

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from fl_sim.aggregation.registry import AGGREGATORS
from fl_sim.aggregation.uploads import Uploads
from fl_sim.engines.inline import InlineGrid
from fl_sim.protocol.messages import detached_message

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
