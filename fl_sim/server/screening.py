"""Which uploads count: those with the right tensors, all finite, and not far out of line.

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
from fl_sim.server.requests import Responses
from fl_sim.server.state import State, UpdateSize
from fl_sim.utils.cores import on_all_cores

# As multiples of a typical update.
_WARNING_LEVEL, _REFUSAL_LEVEL, _REFUSAL_LEVEL_WITHOUT_PEERS = 10, 100, 1000
_HARMLESS_SHARE = 0.01  # of the weights' length: a peer whose loss is near 0 hardly moves at all


@dataclass
class Screening:
    refused: dict[str, ClientResult] = field(default_factory=dict)
    suspects: dict[str, str] = field(default_factory=dict)
    """Far out of line, but counted."""
    bytes_up: int = 0
    usual_update: UpdateSize | None = None


def screen(state: State, responses: Responses) -> Screening:
    """`state` is the one that the clients trained from."""
    plan, result = state.plan, Screening()
    phase, number = plan.phase_at(state.round + 1)
    usual = state.checkpoint.usual_update if number > 1 else None
    everything = plan.names("shared")

    def weights(client: str) -> list[str]:
        sent = phase.sends.get(client, everything)
        return [name for name in sent if plan.tensors[name].kind != "statistic"]

    def measure(client: str) -> tuple[UpdateSize, int] | None:
        try:
            upload = responses.upload(client)
            check_shapes(upload, phase.sends.get(client, everything), plan.tensors)
            batches = math.ceil(plan.training_images(client) / plan.settings.batch_size)
            check_finite({name: upload[name] for name in upload.keys() - weights(client)})
            length = _length(weights(client), upload, state.shared)
            size = UpdateSize(length=length, batches=batches)
            return size, byte_count(upload)
        except (KeyError, ValueError) as error:
            diverged = isinstance(error, FloatingPointError)
            result.refused[client] = ClientResult(
                client=client, error=str(error)[:500], diverged=diverged
            )
            return None

    clients = list(responses.succeeded())
    measured = {c: m for c, m in zip(clients, on_all_cores(measure, clients), strict=True) if m}
    sizes = {client: size for client, (size, _) in measured.items()}
    moved = sorted((c for c in sizes if sizes[c].length), key=lambda c: sizes[c].length)
    # A tensor that one client alone sends is in no mean, and no other could stand in for it.
    senders = Counter(name for sent in phase.sends.values() for name in sent)
    for rank, client in enumerate(moved):
        middle = (len(moved) - 1) // 2  # of the others
        peer = sizes[moved[middle + (rank <= middle)]] if len(moved) > 1 else None
        size = sizes[client]
        over_peer, over_usual = (_excess(size, one) if one else None for one in (peer, usual))
        excess = min((one for one in (over_peer, over_usual) if one is not None), default=0)
        if max(excess, over_usual or 0) <= _WARNING_LEVEL:
            continue
        averaged = len(phase.sends) < 2 or any(senders[name] > 1 for name in phase.sends[client])
        share = size.length / (_length(weights(client), state.shared) or 1e-30)
        if averaged and peer and excess > _REFUSAL_LEVEL and share > _HARMLESS_SHARE:
            reason = _describe(excess)
        elif averaged and over_usual and over_usual > _REFUSAL_LEVEL_WITHOUT_PEERS and share > 1:
            reason = _describe(over_usual)
        else:
            if excess > _WARNING_LEVEL:
                result.suspects[client] = _describe(excess)
            continue
        result.refused[client] = ClientResult(client=client, error=reason, diverged=True)

    result.bytes_up = sum(sent for c, (_, sent) in measured.items() if c not in result.refused)
    sound = [sizes[c] for c in moved if c not in result.refused and c not in result.suspects]
    typical = [one for one in (usual, sound[(len(sound) - 1) // 2] if sound else None) if one]
    result.usual_update = max(typical, key=lambda one: one.length, default=None)
    return result


def _excess(size: UpdateSize, typical: UpdateSize) -> float:
    """A client with more batches may honestly go further, in proportion at most."""
    return size.length / (typical.length * max(1, size.batches / typical.batches))


def _describe(excess: float) -> str:
    return f"its update is far out of line, at {float(f'{excess:.2g}'):,g} times the usual size"


def _length(names: Collection[str], tensors: Tensors, origin: Tensors | None = None) -> float:
    """Of the tensors' difference from `origin`. It raises if they are not finite."""

    def squares(name: str, dtype: type) -> float:
        flat = np.subtract(tensors[name], origin[name] if origin else 0, dtype=dtype).ravel()
        return float(np.einsum("i,i->", flat, flat))

    with np.errstate(over="ignore", invalid="ignore"):
        if not math.isfinite(total := sum(squares(name, np.float32) for name in names)):
            check_finite(tensors)
            total = sum(squares(name, np.float64) for name in names)
    return math.sqrt(total)
