"""Applying a round's aggregators to its uploads, and checking what they return."""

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
    return replace(state, shared=shared, aggregator_states=aggregator_states)


def _apply(
    aggregator: Aggregator,
    state: Tensors | None,
    shared: Tensors,
    uploads: Uploads,
    server_round: int,
) -> Update:
    """Run one aggregator, and turn any fault of it into an error that names it."""
    name = type(aggregator).__name__
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            returned = aggregator.update(state or aggregator.init(shared), shared, uploads)
            state, updated = _validated(returned, shared)
    except MachineError:
        raise
    except Exception as error:  # a user's aggregator may raise anything
        raise RunError(
            f"the aggregator {name} failed in round {server_round}: {describe_exception(error)}"
        ) from error
    # A mean of finite numbers is finite, and this pass would cost every round.
    if isinstance(aggregator, Mean):
        return state, updated
    if not all(np.isfinite(tensor).all() for tensor in updated.values()):
        raise DivergedError(
            f"the aggregator {name} gave NaN or infinity in round {server_round}.", server_round
        )
    return state, updated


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
