"""Which uploads count. An ordinary client adds 0.1 to each of four ones."""

import numpy as np
import pytest
from fake_clients import FakeClients, initial_state, run_to_end

from fl_sim.protocol.plan import PhasePlan
from fl_sim.server.round import training_request
from fl_sim.server.screening import screen
from fl_sim.server.stopping import DivergedError


def screened(steps, state=None):
    state = state or initial_state(sizes=[10] * len(steps))
    clients = FakeClients(lambda client, _: steps["abcde".index(client)])
    return screen(state, clients(training_request(state)))


@pytest.mark.parametrize(
    ("upload", "reason", "diverged"),
    [
        ({"w": np.full(4, np.nan, np.float32)}, "NaN or infinity", True),
        ({"w": np.full(4, np.inf, np.float32)}, "NaN or infinity", True),
        ({"w": np.ones(5, np.float32)}, "not float32 (4,)", False),
        ({"w": np.ones(4, np.float64)}, "float64", False),
        ({"other": np.ones(4, np.float32)}, "wrong set of tensors", False),
    ],
)
def test_a_malformed_upload_is_refused_with_its_reason(upload, reason, diverged):
    screening = screened([0.1, upload, 0.1])
    assert list(screening.refused) == ["b"]
    assert reason in screening.refused["b"].error
    assert screening.refused["b"].diverged == diverged
    assert screening.bytes_up == 2 * 16


@pytest.mark.parametrize(
    ("ratio", "warned", "refused"),
    [(9, [], []), (11, ["b"], []), (99, ["b"], []), (101, [], ["b"]), (1e30, [], ["b"])],
)
def test_an_update_is_named_over_10_times_its_peers_and_refused_over_100(ratio, warned, refused):
    screening = screened([0.1, 0.1 * ratio, 0.1])
    assert (list(screening.outliers), list(screening.refused)) == (warned, refused)


def test_the_warning_gives_the_ratio_to_two_digits():
    assert "an outlier, at 43 times" in screened([0.1, 4.32, 0.1]).outliers["b"]


@pytest.mark.parametrize(
    ("steps", "blamed"), [([0.1, 1e3], ["b"]), ([0.1, 1e3, 0.1, 1e3, 0.1], ["b", "d"])]
)
def test_the_others_are_not_blamed_among_few_clients_or_several_bad_ones(steps, blamed):
    screening = screened(steps)
    assert (sorted(screening.refused), screening.outliers) == (blamed, {})


def test_a_client_with_more_batches_may_move_further_in_proportion():
    larger = initial_state(sizes=(10, 500, 10))
    assert screened([0.1, 5.0, 0.1], larger).outliers == {}
    assert list(screened([0.1, 55.0, 0.1], larger).outliers) == ["b"]


def test_an_update_that_is_tiny_beside_the_weights_is_never_refused():
    screening = screened([1e-5, 5e-3, 1e-5])
    assert (list(screening.outliers), screening.refused) == (["b"], {})


def test_an_update_to_a_tensor_that_no_other_client_sends_is_named_but_counts():
    sends = {"a": ("u",), "b": ("v",), "c": ("w",)}
    phases = (PhasePlan(name="experts", rounds=1, sends=sends),)
    state = initial_state(phases=phases, kinds=dict.fromkeys("uvw", "parameter"))
    screening = screened([0.1, 1e3, 0.1], state)
    assert (list(screening.outliers), screening.refused) == (["b"], {})


def test_a_statistic_is_checked_to_be_finite_but_is_not_measured():
    def upload(statistic):
        return {"w": np.full(4, 1.1, np.float32), "c": np.full(4, statistic, np.float32)}

    state = initial_state(kinds={"w": "parameter", "c": "statistic"})
    screening = screened([upload(1), upload(1e9), upload(np.nan)], state)
    assert (screening.outliers, list(screening.refused)) == ({}, ["c"])


def test_updates_that_all_jump_together_are_judged_against_earlier_rounds():
    clients = FakeClients(lambda _, number: 1e4 if number == 3 else 0.1)
    with pytest.raises(DivergedError, match="diverged in round 3"):
        run_to_end(initial_state(), clients)


def test_a_new_phase_forgets_what_was_usual():
    phases = (PhasePlan(name="first", rounds=2), PhasePlan(name="second", rounds=1))
    clients = FakeClients(lambda _, number: 1e4 if number == 3 else 0.1)
    assert run_to_end(initial_state(phases=phases), clients)[-1].checkpoint.record["left_out"] == {}
