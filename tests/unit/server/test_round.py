"""A round's plain functions, with fake clients and arrays of four numbers."""

import pytest
from fake_clients import FakeClients, failure, initial_state, run_to_end

from fl_sim.protocol.plan import PhasePlan
from fl_sim.server.requests import TIMED_OUT
from fl_sim.server.round import evaluate_absent_clients, run_round


def test_a_round_weighs_uploads_and_losses_by_training_images_and_scores_by_client():
    steps, accuracies = {"a": 0.1, "b": 0.2, "c": 0.4}, {"a": 20.0, "b": 50.0, "c": 80.0}
    clients = FakeClients(lambda client, _: steps[client], lambda client, _: accuracies[client])
    state = run_round(initial_state(sizes=(10, 20, 70)), clients)
    assert state.shared["w"] == pytest.approx([1 + 0.01 + 0.04 + 0.28] * 4)
    record = state.checkpoint.record
    assert record["train_loss"] == pytest.approx(0 * 0.1 + 1 * 0.2 + 2 * 0.7)
    assert (record["accuracy_mean"], record["accuracy_worst"]) == (50, 20)
    assert record["bytes_up"] == 3 * 4 * 4
    assert state.checkpoint.versions == {"a": 1, "b": 1, "c": 1}


def test_a_round_leaves_the_state_that_it_began_with_unchanged():
    before = initial_state()
    run_round(before, FakeClients())
    assert (before.round, before.shared["w"].tolist()) == (0, [1] * 4)
    assert before.checkpoint == initial_state().checkpoint


def test_a_failed_client_has_no_weight_and_keeps_its_last_version():
    def step(client, number):
        return failure(client) if (client, number) == ("b", 2) else {"a": 0.1}.get(client, 0.3)

    first, second = run_to_end(initial_state(rounds=2), FakeClients(step))
    assert second.shared["w"] - first.shared["w"] == pytest.approx([0.2] * 4)
    assert second.checkpoint.versions == {"a": 2, "b": 1, "c": 2}
    assert second.checkpoint.record["left_out"] == {"b": "it broke"}


@pytest.mark.parametrize(("error", "evaluated"), [(TIMED_OUT, "ac"), ("it broke", "abc")])
def test_only_a_client_that_timed_out_in_training_is_not_asked_to_evaluate(error, evaluated):
    clients = FakeClients(lambda client, _: failure(client, error) if client == "b" else 0.1)
    run_round(initial_state(), clients)
    assert list(clients.requests[1].workloads) == list(evaluated)


def test_rounds_are_evaluated_at_each_interval_and_at_the_end_of_each_phase():
    phases = (PhasePlan(name="first", rounds=2), PhasePlan(name="second", rounds=5))
    clients = FakeClients()
    run_to_end(initial_state(phases=phases, eval_every=3), clients)
    evaluations = [request.round_info for request in clients.requests if request.kind == "evaluate"]
    assert [(info.round, info.final) for info in evaluations] == [
        (2, False),
        (3, False),
        (6, False),
        (7, True),
    ]


@pytest.mark.parametrize(
    ("settings", "sent_ahead"),
    [({}, [True, True, False]), ({"epsilon": 3}, [False] * 3), ({"patience": 9}, [False] * 3)],
)
def test_training_goes_along_with_an_evaluation_only_if_it_is_sure_and_free_to_repeat(
    settings, sent_ahead
):
    clients = FakeClients()
    run_to_end(initial_state(**settings), clients)
    evaluations = [request for request in clients.requests if request.kind == "evaluate"]
    assert [request.next_request is not None for request in evaluations] == sent_ahead


def test_a_client_that_missed_the_last_evaluation_is_scored_later_and_alone():
    absent = FakeClients(accuracy=lambda client, _: failure(client) if client == "c" else 40.0)
    (state,) = run_to_end(initial_state(rounds=1), absent)
    returned = FakeClients(accuracy=lambda *_: 70.0)
    record = evaluate_absent_clients(state, returned).checkpoint.record
    assert list(returned.requests[0].workloads) == ["c"]
    assert (state.checkpoint.record["accuracy_mean"], record["accuracy_mean"]) == (40, 50)
