"""Applying a round's aggregators to its uploads, and checking what they return."""

from dataclasses import replace

import numpy as np

from fl_sim.aggregation.aggregator import Aggregator, Update
from fl_sim.aggregation.mean import Mean
from fl_sim.aggregation.uploads import Uploads
from fl_sim.io.tensors import Tensors
from fl_sim.server.aggregator_groups import aggregator_groups
from fl_sim.server.requests import LoadUpload
from fl_sim.server.state import State
from fl_sim.server.stopping import DivergedError
from fl_sim.utils.errors import MachineError, RunError, describe_exception, listing


def combine(state: State, weights: dict[str, int], load: LoadUpload) -> State:
    """Update the shared tensors and the aggregators' states from the weighted clients' uploads."""
    plan, number = state.plan, state.round + 1
    phase, round_in_phase = plan.phase_at(number)
    shared = dict(state.shared)
    aggregator_states = {} if round_in_phase == 1 else dict(state.aggregator_states)
    for group in aggregator_groups(plan, phase, list(weights)):
        uploads = Uploads(
            {name: state.shared[name] for name in group.uploaded},
            {client: weights[client] for client in group.senders},
            load,
            len(plan.split_sizes),
        )
        before = {name: state.shared[name] for name in group.updated}
        aggregator_states[group.key], after = _apply(
            group.aggregator, aggregator_states.get(group.key), before, uploads, number
        )
        shared.update(after)
    return replace(state, shared=shared, aggregator_states=aggregator_states)


def _apply(
    rule: Aggregator, state: Tensors | None, shared: Tensors, uploads: Uploads, server_round: int
) -> Update:
    name = type(rule).__name__
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            result = rule.update(state or rule.init(shared), shared, uploads)
            if not isinstance(result, tuple | list):
                raise TypeError("`update` must return the pair (state, shared)")
            state, updated = result
            state = {str(key): np.asarray(value) for key, value in state.items()}
            updated = {key: np.asarray(value, np.float32) for key, value in updated.items()}
        if odd := [key for key, value in state.items() if value.dtype.kind not in "fiub"]:
            raise TypeError(f"its state must be arrays of numbers, unlike {listing(odd)}")
        shapes = [{key: value.shape for key, value in one.items()} for one in (shared, updated)]
        if odd := sorted({key for key, _ in shapes[0].items() ^ shapes[1].items()}):
            raise ValueError(
                f"it must return each shared tensor in its shape; see {listing(odd, 3)}"
            )
    except MachineError:
        raise
    except Exception as error:  # a user's rule may raise anything
        raise RunError(
            f"the aggregator {name} failed in round {server_round}: {describe_exception(error)}"
        ) from error
    # A mean of finite numbers is finite, and this pass would cost every round.
    if not isinstance(rule, Mean) and not all(np.isfinite(one).all() for one in updated.values()):
        raise DivergedError(
            f"the aggregator {name} gave NaN or infinity in round {server_round}.", server_round
        )
    return state, updated
