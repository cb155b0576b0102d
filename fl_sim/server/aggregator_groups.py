"""Which aggregator combines which tensors in a round."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fl_sim.aggregation.aggregator import Aggregator, Mean
from fl_sim.aggregation.closed_form import ClosedFormAggregator
from fl_sim.aggregation.registry import aggregators
from fl_sim.protocol.plan import PhasePlan, Plan
from fl_sim.tasks.registry import task_for
from fl_sim.utils.errors import RunError

if TYPE_CHECKING:
    from fl_sim.training.method import Method

_WEIGHTS, _STATISTICS, _OTHERS = "weights", "statistics", "others"


@dataclass(frozen=True)
class Group:
    """Shared tensors that one aggregator updates, from the uploads of the same clients."""

    key: str
    """The name under which the checkpoint stores the aggregator's state."""
    aggregator: Aggregator
    senders: tuple[str, ...]
    uploaded: list[str]
    updated: list[str]


def aggregator_groups(plan: Plan, phase: PhasePlan, clients: list[str]) -> list[Group]:
    """Divide the shared tensors among the aggregators, given the clients whose uploads count."""
    if phase.solves is None:
        return _training_groups(plan, phase, clients)
    uploaded = list(phase.sends[clients[0]])
    if not uploaded:  # each client has solved for its own head
        return []
    head = task_for(plan.settings).closed_form_head(plan.job)
    aggregator = ClosedFormAggregator(head, phase.solves, plan.heads)
    return [Group(_STATISTICS, aggregator, tuple(clients), uploaded, list(plan.names("shared")))]


def _training_groups(plan: Plan, phase: PhasePlan, clients: list[str]) -> list[Group]:
    """Group the tensors of a phase that trains.

    The run's aggregator gets the weights that every client sends, and the method's own gets its
    statistics. All others, such as A2XP's experts, get the mean of the clients that send them.
    """
    sends = {client: set(names) for client, names in phase.sends.items()}
    by_key = {_WEIGHTS: _chosen_aggregator(plan), _OTHERS: Mean()}
    tensors: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for name in plan.names("shared"):
        senders = tuple(client for client in clients if not sends or name in sends[client])
        if not senders:
            continue
        kind = plan.tensors[name].kind
        if not all(name in sent for sent in sends.values()):
            key = _OTHERS
        elif kind == "statistic":
            key = _STATISTICS
        elif kind == "buffer" and by_key[_WEIGHTS].parameters_only:
            key = _OTHERS
        else:
            key = _WEIGHTS
        tensors.setdefault((key, senders), []).append(name)
    if any(key == _STATISTICS for key, _ in tensors):
        by_key[_STATISTICS] = _statistics_aggregator(plan)
    return [
        Group(key, by_key[key], senders, names, names) for (key, senders), names in tensors.items()
    ]


def _chosen_aggregator(plan: Plan) -> Aggregator:
    settings = plan.settings
    root = plan.aggregator_root
    if settings.scope != "federated":  # there is one party
        return Mean()
    if plan.method_aggregates:
        rule = _method(plan).weights_rule()
        assert rule
        return rule
    if aggregators.code(settings, root, as_loaded=True) != plan.aggregator_code:
        raise RunError(f"the aggregator {settings.aggregator} has changed since this run began.")
    return aggregators.create(settings, root)


def _statistics_aggregator(plan: Plan) -> Aggregator:
    if plan.settings.scope != "federated":
        return Mean()
    return _method(plan).statistics_rule()


def _method(plan: Plan) -> "Method":
    from fl_sim.methods.registry import methods  # most runs' servers never load PyTorch

    return methods.create(plan.settings, plan.job.method_root)
