"""Applying a round's aggregators to its uploads, and checking what they return."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from fl_sim.aggregation.aggregator import Aggregator, Mean, Update
from fl_sim.aggregation.uploads import Uploads
from fl_sim.io.tensors import Tensors
from fl_sim.server.aggregator_groups import aggregator_groups
from fl_sim.server.requests import LoadUpload
from fl_sim.server.state import State
from fl_sim.server.stopping import DivergedError
from fl_sim.utils.errors import MachineError, RunError, describe_exception, listing


def aggregate(state: State, weights: dict[str, int], load: LoadUpload) -> State:
    """Update the shared tensors and the aggregators' states from the weighted clients' uploads."""
    plan = state.plan
    server_round = state.round + 1
    phase, round_in_phase = plan.phase_at(server_round)
    shared = dict(state.shared)
    aggregator_states = {} if round_in_phase == 1 else dict(state.aggregator_states)
    for group in aggregator_groups(plan, phase, list(weights)):
        uploads = Uploads(
            shared={name: state.shared[name] for name in group.uploaded},
            weights={client: weights[client] for client in group.senders},
            load=load,
            population=len(plan.split_sizes),
        )
        before = {name: state.shared[name] for name in group.updated}
        aggregator_states[group.key], after = _apply(
            group.aggregator, aggregator_states.get(group.key), before, uploads, server_round
        )
        shared.update(after)
        if group.aggregator.personalizes:
            update = aggregator_states[group.key], after
            state = _give_to_clients(state, group.aggregator, update, uploads)
    return replace(state, shared=shared, aggregator_states=aggregator_states)


def _apply(
    aggregator: Aggregator,
    state: Tensors | None,
    shared: Tensors,
    uploads: Uploads,
    server_round: int,
) -> Update:
    """Run one aggregator, and turn any fault of it into an error that names it."""
    with _blaming(aggregator, server_round):
        returned = aggregator.update(state or aggregator.init(shared), shared, uploads)
        state, updated = _validated(returned, shared)
    # A mean of finite numbers is finite, and this pass would cost every round.
    if not isinstance(aggregator, Mean):
        _require_finite(aggregator, updated, server_round)
    return state, updated


def _give_to_clients(
    state: State, aggregator: Aggregator, update: Update, uploads: Uploads
) -> State:
    """Store the tensors that an aggregator gives to single clients, as it yields them."""
    assert state.client_models
    server_round = state.round + 1
    versions = dict(state.checkpoint.model_versions)
    with _blaming(aggregator, server_round):
        returned = aggregator.for_clients(*update, uploads)
        for client, given in returned.items() if isinstance(returned, dict) else returned:
            if client not in state.plan.split_sizes:
                raise ValueError(f"`for_clients` names {client!r}, which is no client")
            expected = {name: update[1][name] for name in given if name in update[1]}
            _, tensors = _validated(({}, given), expected)
            _require_finite(aggregator, tensors, server_round)
            version = versions.get(client)
            earlier = state.client_models.load(client, version) if version else {}
            state.client_models.save(client, server_round, {**earlier, **tensors})
            versions[client] = server_round
    return state.with_checkpoint(model_versions=versions)


@contextmanager
def _blaming(aggregator: Aggregator, server_round: int) -> Iterator[None]:
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            yield
    except (MachineError, DivergedError):
        raise
    except Exception as error:  # a user's aggregator may raise anything
        raise RunError(
            f"the aggregator {type(aggregator).__name__} failed in round {server_round}: "
            f"{describe_exception(error)}"
        ) from error


def _require_finite(aggregator: Aggregator, tensors: Tensors, server_round: int) -> None:
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        name = type(aggregator).__name__
        raise DivergedError(
            f"the aggregator {name} gave NaN or infinity in round {server_round}.", server_round
        )


def _validated(returned: object, shared: Tensors) -> Update:
    """Convert what `Aggregator.update` returned to arrays, or raise if it is not a valid pair."""
    if not isinstance(returned, tuple | list):
        raise TypeError("`update` must return the pair (state, shared)")
    state, updated = returned
    state = {str(key): np.asarray(value) for key, value in state.items()}
    updated = {key: np.asarray(value, np.float32) for key, value in updated.items()}

    not_numbers = [key for key, value in state.items() if value.dtype.kind not in "fiub"]
    if not_numbers:
        raise TypeError(f"its state must be arrays of numbers, unlike {listing(not_numbers)}")
    expected = {(key, value.shape) for key, value in shared.items()}
    found = {(key, value.shape) for key, value in updated.items()}
    mismatched = sorted({key for key, _ in expected ^ found})
    if mismatched:
        raise ValueError(
            f"it must return each shared tensor in its shape; see {listing(mismatched, 3)}"
        )
    return state, updated
