"""Screening uploads: one counts if it has the right tensors, is finite, and is no gross outlier.

This catches faults. It is no defence against a client that keeps within the bounds.
"""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from fl_sim.io.tensors import Tensors, byte_count
from fl_sim.protocol.checks import check_finite, check_shapes
from fl_sim.protocol.messages import ClientResult
from fl_sim.protocol.plan import PhasePlan
from fl_sim.server.requests import Responses
from fl_sim.server.state import State, UpdateSize
from fl_sim.utils.cores import on_all_cores

# These are multiples of a typical update's L2 norm.
_WARNING_RATIO = 10
_REFUSAL_RATIO = 100
_REFUSAL_RATIO_WITHOUT_PEERS = 1000

# A peer whose loss is near 0 hardly moves, so an update that is tiny beside the weights may pass.
_HARMLESS_FRACTION = 0.01


@dataclass
class Screening:
    """The outcome of screening one round's uploads."""

    refused: dict[str, ClientResult] = field(default_factory=dict)
    """A failed result for each client whose upload does not count."""
    outliers: dict[str, str] = field(default_factory=dict)
    """A warning for each client whose update is unusually large, but counts."""
    bytes_up: int = 0
    usual_update: UpdateSize | None = None


def screen(state: State, responses: Responses) -> Screening:
    """Decide which uploads count. `state` is the one that the clients trained from."""
    phase, round_in_phase = state.plan.phase_at(state.round + 1)
    usual = state.checkpoint.usual_update if round_in_phase > 1 else None
    screening = Screening()
    sizes: dict[str, UpdateSize] = {}
    bytes_up: dict[str, int] = {}

    def measure(client: str) -> None:
        try:
            upload = responses.upload(client)
            sizes[client] = _update_size(state, phase, client, upload)
            bytes_up[client] = byte_count(upload)
        except (KeyError, ValueError) as error:
            diverged = isinstance(error, FloatingPointError)
            failure = ClientResult(client=client, error=str(error)[:500], diverged=diverged)
            screening.refused[client] = failure

    clients = list(responses.succeeded())
    on_all_cores(measure, clients)

    moved = [client for client in clients if client in sizes and sizes[client].norm]
    moved.sort(key=lambda client: sizes[client].norm)
    for rank, client in enumerate(moved):
        peer = sizes[moved[_median_of_others(rank, len(moved))]] if len(moved) > 1 else None
        ratio, is_refused = _judge(state, phase, client, sizes[client], peer, usual)
        if is_refused:
            failure = ClientResult(client=client, error=_describe(ratio), diverged=True)
            screening.refused[client] = failure
        elif ratio > _WARNING_RATIO:
            screening.outliers[client] = _describe(ratio)

    screening.bytes_up = sum(bytes_up[client] for client in bytes_up.keys() - screening.refused)
    flagged = screening.refused.keys() | screening.outliers.keys()
    ordinary = [sizes[client] for client in moved if client not in flagged]
    screening.usual_update = _usual_update(usual, ordinary)
    return screening


def _update_size(state: State, phase: PhasePlan, client: str, upload: Tensors) -> UpdateSize:
    """Measure how far a client moved. A malformed or non-finite upload raises a ValueError."""
    plan = state.plan
    check_shapes(upload, phase.sends.get(client, plan.names("shared")), plan.tensors)
    weight_names = _weight_names(state, phase, client)
    check_finite({name: upload[name] for name in upload.keys() - weight_names})
    batches = math.ceil(plan.training_images(client) / plan.settings.batch_size)
    received = state.shared_for(client)
    return UpdateSize(norm=_l2_norm(weight_names, upload, received), batches=batches)


def _weight_names(state: State, phase: PhasePlan, client: str) -> list[str]:
    """List the tensors that a client sends, apart from statistics, which have other scales."""
    sent = phase.sends.get(client, state.plan.names("shared"))
    return [name for name in sent if state.plan.tensors[name].kind != "statistic"]


def _median_of_others(rank: int, count: int) -> int:
    """Return the median's position in a sorted list, leaving out the item at `rank`."""
    middle = (count - 1) // 2
    return middle + 1 if rank <= middle else middle


def _judge(
    state: State,
    phase: PhasePlan,
    client: str,
    size: UpdateSize,
    peer: UpdateSize | None,
    usual: UpdateSize | None,
) -> tuple[float, bool]:
    """Return how many times too large an update is, and whether it must be refused.

    An update is compared with its median peer's in this round, and with what is usual in this
    phase. It is an outlier only as far as both say so, unless it dwarfs the weights themselves.
    """
    ratio = min((_ratio(size, typical) for typical in (peer, usual) if typical), default=0)
    ratio_to_usual = _ratio(size, usual) if usual else 0
    if max(ratio, ratio_to_usual) <= _WARNING_RATIO or not _is_averaged(phase, client):
        return ratio, False
    weights_norm = _l2_norm(_weight_names(state, phase, client), state.shared)
    fraction = size.norm / (weights_norm or 1e-30)
    if peer and ratio > _REFUSAL_RATIO and fraction > _HARMLESS_FRACTION:
        return ratio, True
    if ratio_to_usual > _REFUSAL_RATIO_WITHOUT_PEERS and fraction > 1:
        return ratio_to_usual, True
    return ratio, False


def _is_averaged(phase: PhasePlan, client: str) -> bool:
    """Say whether an upload enters a mean. If not, no other client could stand in for it."""
    if len(phase.sends) < 2:
        return True
    senders = Counter(name for sent in phase.sends.values() for name in sent)
    return any(senders[name] > 1 for name in phase.sends[client])


def _ratio(size: UpdateSize, typical: UpdateSize) -> float:
    """Compare two updates. A client with more batches may go further, in proportion at most."""
    return size.norm / (typical.norm * max(1, size.batches / typical.batches))


def _usual_update(previous: UpdateSize | None, ordinary: list[UpdateSize]) -> UpdateSize | None:
    """Return the largest median update of the phase, given this round's in ascending order."""
    if not ordinary:
        return previous
    median = ordinary[(len(ordinary) - 1) // 2]
    return previous if previous and previous.norm >= median.norm else median


def _describe(ratio: float) -> str:
    two_digits = float(f"{ratio:.2g}")
    return f"its update is an outlier, at {two_digits:,g} times the usual size"


def _l2_norm(names: Collection[str], tensors: Tensors, origin: Tensors | None = None) -> float:
    """Return the L2 norm of the tensors' difference from `origin`. Non-finite tensors raise."""

    def squares(name: str, dtype: type) -> float:
        flat = np.subtract(tensors[name], origin[name] if origin else 0, dtype=dtype).ravel()
        return float(np.einsum("i,i->", flat, flat))

    with np.errstate(over="ignore", invalid="ignore"):
        total = sum(squares(name, np.float32) for name in names)
        if not math.isfinite(total):  # finite tensors can still overflow float32's squares
            check_finite(tensors)
            total = sum(squares(name, np.float64) for name in names)
    return math.sqrt(total)
