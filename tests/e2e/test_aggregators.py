"""The server's rules, against Flower's strategies and against formulas worked by hand."""

import numpy as np
import pytest
from samples import A2XP_ARGS, TINY, TINY_RESNET, prepare, shared

import fl_sim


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


@pytest.mark.long
def test_the_median_learns_digits_beside_a_reversed_client_and_the_mean_does_not():
    settings = TINY | {"partition": "iid", "clients": 5, "rounds": 8, "eval_every": 8, "lr": 0.003}
    settings |= {"model_args": {"embed_dim": 32, "depth": 1}, "batch_size": 16}
    settings |= {"method": "faulty:Scaled", "method_args": "factor=-4,head=false"}
    accuracy = {
        name: fl_sim.run(**settings, aggregator=name)["accuracy_mean"]
        for name in ("mean", "median")
    }
    assert accuracy["median"] > 70 > 35 > accuracy["mean"]


def test_a_robust_rule_with_too_few_clients_says_that_it_guards_nothing(tiny):
    assert "drops none of 3" in fl_sim.run(**tiny, aggregator="trimmed-mean")["warnings"][0]
