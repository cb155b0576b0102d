"""Which rule combines which tensors, and the check on what a rule returns."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from fl_sim.aggregation.aggregator import Aggregator, Update
from fl_sim.aggregation.closed_form import PART, as_classifiers, within_part
from fl_sim.aggregation.findings_head import head_rule
from fl_sim.aggregation.mean import Mean
from fl_sim.aggregation.registry import aggregators
from fl_sim.aggregation.uploads import Uploads
from fl_sim.io.tensors import Tensors
from fl_sim.privacy.secure_aggregation import unmasked_sum
from fl_sim.protocol.plan import Plan
from fl_sim.server.state import State
from fl_sim.server.stopping import DivergedError
from fl_sim.utils.errors import MachineError, RunError, describe_exception, listing

_WEIGHTS, _STATISTICS, _OTHERS = "weights", "statistics", "others"


def combine(state: State, clients: list[str], load: Callable[[str], Tensors]) -> State:
    """With the shared tensors, and the rules' states, that follow from these clients' uploads."""
    plan, round_info = state.plan, state.plan.round_info(state.round + 1)
    weights = {client: plan.weight(client) for client in clients}
    if plan.settings.uses_secagg:
        load, weights = _as_one_client(state, clients, load), {clients[0]: 1}
        clients = clients[:1]
    if step := plan.phase_at(round_info.round)[0].solves:
        return _solve(state, step, clients, load)
    begins = plan.phase_at(round_info.round)[1] == 1
    shared, rule_states = dict(state.shared), {} if begins else dict(state.rule_states)
    for (group, senders), (rule, names) in _groups(plan, round_info.round, clients).items():
        own = {name: state.shared[name] for name in names}
        uploads = Uploads(own, {one: weights[one] for one in senders}, load, len(plan.split_sizes))
        rule_states[group], updated = _apply(
            rule, rule_states.get(group), own, uploads, round_info.round
        )
        shared.update(updated)
    return replace(state, shared=shared, rule_states=rule_states)


def _as_one_client(
    state: State, clients: list[str], load: Callable[[str], Tensors]
) -> Callable[[str], Tensors]:
    """Whose upload is the masked ones' mean, or under a closed-form head their sum."""
    phase = state.plan.phase_at(state.round + 1)[0]
    received = phase.receives.get(clients[0], state.shared)
    total = 1 if phase.solves else sum(map(state.plan.weight, clients))
    try:
        changes = unmasked_sum(map(load, clients))
    except FloatingPointError as error:
        raise DivergedError(f"in round {state.round + 1}, {error}.", state.round) from error
    upload = {
        name: change / total + (state.shared[name] if name in received else 0)
        for name, change in changes.items()
    }
    if not phase.solves:
        upload = {name: np.asarray(one, np.float32) for name, one in upload.items()}
    return lambda _: upload


def _solve(state: State, step: str, clients: list[str], load: Callable[[str], Tensors]) -> State:
    if not (held := dict(within_part(state.shared))):  # each client has solved its own
        return state
    rule = head_rule(state.plan.job)
    sums = {name: np.zeros(held[name].shape) for name in rule.sent[step]}
    for upload in map(within_part, map(load, sorted(clients))):
        for name in sums:
            sums[name] += upload[name]
    with threadpool_limits(1):  # or the last bits would follow the number of cores
        solved = rule.solved(held | sums, step)
    named = {f"{PART}.{name}": tensor for name, tensor in solved.items()}
    named |= as_classifiers(solved["head"], state.plan.heads)
    return replace(state, shared={name: named.get(name, old) for name, old in state.shared.items()})


def _groups(
    plan: Plan, server_round: int, clients: list[str]
) -> dict[tuple[str, tuple[str, ...]], tuple[Aggregator, list[str]]]:
    """The setting's rule gets the weights that every client sends. A2XP's experts are not such."""
    sends = {client: set(names) for client, names in plan.phase_at(server_round)[0].sends.items()}
    rules = {_WEIGHTS: _chosen_rule(plan), _OTHERS: Mean()}
    groups: dict[tuple[str, tuple[str, ...]], tuple[Aggregator, list[str]]] = {}
    for name in plan.names("shared"):
        if not (senders := tuple(c for c in clients if not sends or name in sends[c])):
            continue
        kind = plan.tensors[name].kind
        if not all(name in sent for sent in sends.values()):
            group = _OTHERS
        elif kind == "statistic":
            group = _STATISTICS
            rules[group] = rules.get(group) or _methods_rule(plan)
        else:
            group = _OTHERS if kind == "buffer" and rules[_WEIGHTS].parameters_only else _WEIGHTS
        groups.setdefault((group, senders), (rules[group], []))[1].append(name)
    return groups


def _chosen_rule(plan: Plan) -> Aggregator:
    settings, root = plan.settings, plan.aggregator_root
    if settings.scope != "federated":  # there is one party
        return Mean()
    if aggregators.code(settings, root, as_loaded=True) != plan.aggregator_code:
        raise RunError(f"the aggregator {settings.aggregator} has changed since this run began.")
    return aggregators.create(settings, root)


def _methods_rule(plan: Plan) -> Aggregator:
    if plan.settings.scope != "federated":
        return Mean()
    from fl_sim.methods.registry import methods  # most runs' servers never load PyTorch

    return methods.create(plan.settings, plan.job.method_root).statistics_rule()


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
