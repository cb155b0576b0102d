"""Pairwise masks: `masked` acts on each upload at its client, and `unmasked_sum` on them all."""

import hashlib
import json
from collections.abc import Iterable, Mapping

import numpy as np
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fl_sim.basics.errors import RunError
from fl_sim.basics.tensor_files import Tensors
from fl_sim.privacy.streams import KEY_BYTES, Stream
from fl_sim.protocol.plan import Job, Turn

CHECK = ".check"
"""A zero that is masked like the rest, so that the server sees whether the masks cancel."""
_UNIT = 2.0**-28


def occasion(job: Job, turn: Turn, received: Tensors) -> str:
    """No two messages may be masked on one. `job` is as the server sent it.

    Sites that got other weights or settings have another, or the server could have all but one
    learn nothing, and read that one's update in the sum.
    """
    about = job.run_id, job.terms(), job.settings.rounds, turn.round, turn.phase, "train"
    content = hashlib.sha256(json.dumps(about, sort_keys=True).encode())
    for name in sorted(received):
        content.update(json.dumps([name, received[name].shape]).encode())
        content.update(np.ascontiguousarray(received[name]).data)
    return content.hexdigest()


def masked(
    upload: Tensors,
    received: Tensors,
    weight: int,
    client: str,
    secrets: Mapping[str, bytes],
    on: str,
) -> dict[str, np.ndarray]:
    """The weighted change in fixed point. `secrets` has the one shared with each other site."""
    streams = {
        other: Stream(HKDF(SHA256(), KEY_BYTES, None, on.encode()).derive(secret))
        for other, secret in secrets.items()
    }
    limit, result = 2.0**63 / (len(secrets) + 1), {}
    for name, tensor in sorted({**upload, CHECK: np.zeros(1)}.items()):
        change = np.subtract(tensor, received.get(name, 0), dtype=np.float64)
        units = np.asarray(np.rint(change * (weight / _UNIT)))
        if not np.abs(units).max(initial=0) < limit:
            raise FloatingPointError(
                f"its {name} has changed too much to be masked without overflow; "
                "a lower `lr` may help"
            )
        result[name] = words = units.astype(np.int64).view(np.uint64)
        for other, stream in streams.items():
            (np.add if client < other else np.subtract)(
                words, stream.words(*words.shape), out=words
            )
    return result


def unmasked_sum(uploads: Iterable[Tensors]) -> dict[str, np.ndarray]:
    """Of the weighted changes. It is exact, whatever the masks and the order."""
    sums: dict[str, np.ndarray] = {}
    for upload in uploads:
        for name, words in upload.items():
            total = sums.setdefault(name, np.zeros(words.shape, np.uint64))
            np.add(total, words, out=total)
    if sums.pop(CHECK).any():
        raise RunError("the sites' masks do not cancel, so they differ in their keys or weights.")
    return {name: np.asarray(total.view(np.int64) * _UNIT) for name, total in sums.items()}
