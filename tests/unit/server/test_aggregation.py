"""Which aggregator gets which tensors, and what becomes of its state and its faults."""

from dataclasses import dataclass

import numpy as np
import pytest
from fake_clients import FakeClients, initial_state, run_to_end

import fl_sim
from fl_sim.protocol.plan import PhasePlan
from fl_sim.server.round import run_round
from fl_sim.server.stopping import DivergedError

MOMENTUM = {"aggregator": "fedavgm", "aggregator_args": {"lr": 1.0, "momentum": 0.5}}


def test_momentum_carries_over_rounds_and_starts_again_with_each_phase():
    phases = (PhasePlan(name="first", rounds=2), PhasePlan(name="second", rounds=1))
    states = run_to_end(initial_state(phases=phases, **MOMENTUM), FakeClients())
    assert [state.shared["w"][0] for state in states] == pytest.approx([1.1, 1.25, 1.35])


def test_an_optimizer_on_the_server_leaves_buffers_to_the_mean():
    kinds = {"w": "parameter", "variance": "buffer"}
    last = run_to_end(initial_state(rounds=2, kinds=kinds, **MOMENTUM), FakeClients())[-1]
    assert (last.shared["w"][0], last.shared["variance"][0]) == pytest.approx((1.25, 1.2))


def test_a_tensor_that_only_some_clients_send_gets_their_mean():
    sends = {"a": ("w", "v"), "b": ("w", "v"), "c": ("w",)}
    state = initial_state(
        sizes=(10, 30, 10),
        phases=(PhasePlan(name="uneven", rounds=1, sends=sends),),
        kinds={"w": "parameter", "v": "parameter"},
        aggregator="median",
    )
    steps = {"a": 0.1, "b": 0.5, "c": 0.2}
    shared = run_round(state, FakeClients(lambda client, _: steps[client])).shared
    assert (shared["w"][0], shared["v"][0]) == pytest.approx((1.2, 1.4))


@dataclass(frozen=True)
class Returning(fl_sim.Aggregator):
    value: object

    def update(self, state, shared, uploads):
        return self.value


@pytest.mark.parametrize(
    ("value", "error", "cause"),
    [
        ({"w": np.ones(4)}, fl_sim.RunError, "must return the pair"),
        (({}, {"w": np.ones(3)}), fl_sim.RunError, "each shared tensor in its shape; see w"),
        (({}, {}), fl_sim.RunError, "each shared tensor in its shape; see w"),
        (({"note": "text"}, {"w": np.ones(4)}), fl_sim.RunError, "arrays of numbers, unlike note"),
        (({}, {"w": np.full(4, np.inf)}), DivergedError, "gave NaN or infinity in round 1"),
    ],
)
def test_an_aggregator_that_returns_something_invalid_is_named(monkeypatch, value, error, cause):
    chosen = "fl_sim.server.aggregator_groups._chosen_aggregator"
    monkeypatch.setattr(chosen, lambda plan: Returning(value))
    with pytest.raises(error, match=f"the aggregator Returning .*{cause}"):
        run_round(initial_state(), FakeClients())
