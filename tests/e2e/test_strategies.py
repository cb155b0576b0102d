"""The exported strategies, in Flower's own loop and inside its wrappers."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import adaptiveclipping_mod, fixedclipping_mod
from flwr.serverapp.strategy import (
    DifferentialPrivacyClientSideAdaptiveClipping,
    DifferentialPrivacyClientSideFixedClipping,
    DifferentialPrivacyServerSideFixedClipping,
    Strategy,
)
from safetensors.numpy import load_file
from samples import ROOT, command, outcome, prepare, shared

import fl_sim
from fl_sim.client_app import app
from fl_sim.engines import inline
from fl_sim.engines.inline import InlineGrid
from fl_sim.models.devices import preserve_torch_state
from fl_sim.strategies import FedAvg, FedRep


def start(strategy, wrapper=None, rounds=None):
    with preserve_torch_state():
        return (wrapper or strategy).start(
            inline.InlineGrid(), strategy.initial_arrays, rounds or strategy.num_rounds
        )


def flat(tensors, order):
    return np.concatenate([np.ravel(tensors[name]) for name in order])


def moved(strategy, result):
    before, after = (
        {name: array.numpy() for name, array in arrays.items()}
        for arrays in (strategy.initial_arrays, result.arrays)
    )
    return flat(after, before) - flat(before, before)


def test_the_examples_noise_is_its_multiplier_times_what_one_client_can_change(tiny, monkeypatch):
    """One client has most of the images, and only half of the clients train in a round."""
    rows = [f"{i},{'big' if i > 17 else 'abcde'[i % 5]}\n" for i in range(96)]
    Path("split.csv").write_text("index,client\n" + "".join(rows))
    uneven = {"partition": "split.csv", "min_samples": 2, "rounds": 1, "fraction": 0.5, "seed": 0}
    settings, example = tiny | uneven, runpy.run_path(ROOT / "clients/own-server/private_server.py")
    prepared, clip = prepare(settings), 0.01
    assert "big" in prepared.plan.sample(1)

    def weights(out, noise):
        config = settings | {"out": out, "clipping-norm": clip, "noise": noise}
        with preserve_torch_state():
            example["app"](inline.InlineGrid(), Context(0, 0, {}, RecordDict(), config))
        return flat(load_file(f"{out}/shared.safetensors"), prepared.initial)

    def with_big_reversed(message, context):
        reply = app(message, context)
        if upload := reply.content.array_records.get("arrays.big"):
            for name, array in upload.items():
                upload[name] = type(array)(2 * prepared.initial[name] - array.numpy())
        return reply

    np.random.seed(0)
    quiet, noisy = weights("quiet", 0), weights("noisy", 2)
    monkeypatch.setattr(inline, "app", with_big_reversed)
    sensitivity = np.linalg.norm(weights("reversed", 0) - quiet) / 2
    assert sensitivity == pytest.approx(clip / 3, rel=0.01)
    assert np.std(noisy - quiet) == pytest.approx(2 * sensitivity, rel=0.05)


@pytest.mark.parametrize("adaptive", [False, True])
def test_flowers_client_side_clipping_gets_its_config(tiny, monkeypatch, adaptive):
    clipping = ClientApp()
    clipping.train(mods=[adaptiveclipping_mod if adaptive else fixedclipping_mod])(
        lambda m, c: app(m, c)
    )
    clipping.evaluate()(lambda m, c: app(m, c))
    monkeypatch.setattr(inline, "app", clipping)
    strategy = FedRep(**tiny | {"rounds": 1})
    wrapper = (
        DifferentialPrivacyClientSideAdaptiveClipping(
            strategy, 1e-6, 3, 0.01, clipped_count_stddev=1
        )
        if adaptive
        else DifferentialPrivacyClientSideFixedClipping(strategy, 0, 0.01, 3)
    )
    assert 0.003 < np.linalg.norm(moved(strategy, start(strategy, wrapper))) <= 0.01001


@pytest.mark.parametrize("rounds", [1, 2, 3])
@pytest.mark.long
def test_a_finished_run_is_called_finished_and_exports_what_fl_sim_run_would(tiny, rounds):
    for _ in range(2):  # as a ServerApp that is run again
        start(FedRep(**tiny), rounds=rounds)
    expected = fl_sim.run(**tiny | {"out": "plain", "rounds": rounds}, method="fedrep")
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary | {"seconds": 0} == expected | {"seconds": 0}
    assert command("report", "run")[0] == 0
    done = "1 round" if rounds == 1 else f"{rounds} rounds"
    assert f"after {done} and" in Path("run/report.html").read_text()
    for out in ("run", "plain"):
        assert command("export", out, "--client", "c01", "--out", f"{out}-model")[0] == 0
    np.testing.assert_equal(*(load_file(f"{o}-model/model.safetensors") for o in ("run", "plain")))


def test_an_export_has_the_wrappers_noise_and_says_if_its_loop_ended_early(tiny):
    strategy = FedAvg(**tiny)
    result = start(strategy, DifferentialPrivacyServerSideFixedClipping(strategy, 1, 0.1, 3), 1)
    status, _, errors = command("export", "run", "--out", "model")
    assert (status, "round 1 of the 2 that were planned" in errors) == (0, True)
    noised = {name: array.numpy() for name, array in result.arrays.items()}
    np.testing.assert_equal(load_file("model/model.safetensors"), noised)


@pytest.mark.parametrize(
    "given", [{"method": "scaffold"}, {"method": "ditto", "aggregator": "fedyogi"}]
)
def test_any_method_and_rule_give_fl_sim_runs_bits_in_flowers_loop(tiny, given):
    start(fl_sim.strategies.Federated(**tiny | given))
    fl_sim.run(**tiny | given | {"out": "plain"})
    assert outcome("run", states=False) == outcome("plain", states=False)
    assert command("export", "run", "--client", "c00", "--out", "model")[0] == 0


def test_a_failed_loop_is_called_failed_and_its_export_says_so(tiny):
    with pytest.raises(fl_sim.RunError):
        start(fl_sim.strategies.Federated(**tiny, method="faulty:Poisoned"))
    assert json.loads(Path("run/summary.json").read_text())["status"] == "failed"
    assert "then the run failed" in command("export", "run", "--client", "c00", "--out", "model")[2]


@pytest.mark.parametrize(
    "name", ["FedAvg", "FedPerfix", "APFL", "FedBN", "FedRep", "FedBABU", "A2XP"]
)
@pytest.mark.long
def test_an_exported_strategy_in_flowers_own_loop_gives_the_built_in_result(tiny, tiny_a2xp, name):
    settings = {k: v for k, v in (tiny_a2xp if name == "A2XP" else tiny).items() if k != "method"}
    fl_sim.run(**settings | {"out": "built-in"}, method=name.lower())
    strategy = getattr(fl_sim.strategies, name)(**settings)
    assert isinstance(strategy, Strategy)
    with preserve_torch_state():
        result = strategy.start(InlineGrid(), strategy.initial_arrays, strategy.num_rounds)
    np.testing.assert_equal(
        {key: array.numpy() for key, array in result.arrays.items()},
        {key: tensor.numpy() for key, tensor in shared("built-in").items()},
    )
