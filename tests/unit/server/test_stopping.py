"""The quorum, early stopping, and the rounds that a run keeps."""

import pytest
from fake_clients import FakeClients, failure, initial_state, run_to_end

from fl_sim.protocol.plan import PhasePlan
from fl_sim.server.round import run_round
from fl_sim.server.state import CHOSEN
from fl_sim.server.stopping import LAST_GOOD, DivergedError
from fl_sim.utils.errors import RunError


def failing(names, **details):
    return FakeClients(lambda client, _: failure(client, **details) if client in names else 0.1)


def scoring(*accuracies):
    return FakeClients(accuracy=lambda _, number: float(accuracies[number - 1]))


@pytest.mark.parametrize(("clients", "quorum", "needed"), [(4, 0.5, 2), (3, 0.5, 2), (25, 0.28, 7)])
def test_a_round_needs_the_quorum_of_its_clients_rounded_up(clients, quorum, needed):
    state = initial_state(sizes=[10] * clients, quorum=quorum)
    names = state.plan.job.clients
    assert len(run_round(state, failing(names[needed:])).checkpoint.record["trained"]) == needed
    with pytest.raises(RunError, match=f"{needed - 1} of {clients} clients trained") as raised:
        run_round(state, failing(names[needed - 1 :]))
    assert "The same command resumes" in str(raised.value)


def test_a_divergence_on_every_client_blames_none_and_offers_no_repeat():
    with pytest.raises(DivergedError, match="on every client") as raised:
        run_round(initial_state(), failing("abc", diverged=True))
    assert raised.value.weights_of == 0
    assert "same command" not in str(raised.value)


def test_a_divergence_in_evaluation_is_of_that_rounds_weights():
    clients = FakeClients(accuracy=lambda client, _: failure(client, diverged=True))
    with pytest.raises(DivergedError) as raised:
        run_round(initial_state(), clients)
    assert raised.value.weights_of == 1


def test_the_round_before_is_kept_until_the_weights_have_been_evaluated():
    states = run_to_end(initial_state(rounds=4, eval_every=3), FakeClients())
    kept = [state.checkpoint.retained.get(LAST_GOOD) for state in states]
    assert [earlier and earlier.round for earlier in kept] == [0, 1, None, None]


@pytest.mark.parametrize("select_by", ["accuracy", "balanced-accuracy", "auc", "loss"])
def test_patience_counts_evaluations_since_the_best_and_a_tie_is_no_gain(select_by):
    state = initial_state(rounds=9, patience=2, select_by=select_by)
    last = run_to_end(state, scoring(50, 40, 60, 60, 55, 99, 99, 99, 99))[-1]
    assert (last.round, last.checkpoint.retained[CHOSEN].round) == (5, 3)


def test_a_round_that_gains_only_by_losing_a_client_is_not_the_best():
    def accuracy(client, number):
        if client != "c":
            return 90.0
        return failure(client) if number == 2 else 10.0

    last = run_to_end(initial_state(rounds=2, patience=5), FakeClients(accuracy=accuracy))[-1]
    assert last.checkpoint.retained[CHOSEN].round == 1


def test_only_a_round_of_the_last_phase_can_be_chosen():
    phases = (PhasePlan(name="first", rounds=2), PhasePlan(name="second", rounds=2))
    last = run_to_end(initial_state(phases=phases, patience=5), scoring(99, 99, 20, 10))[-1]
    assert last.checkpoint.retained[CHOSEN].round == 3
