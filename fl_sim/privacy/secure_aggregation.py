"""Secure aggregation by pairwise masks, which cancel in the sum over all clients.

Each client calls `encode_upload`, and the server calls `decode_sum` on all the results.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping

import numpy as np
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fl_sim.io.tensors import Tensors
from fl_sim.privacy.secure_random import KEY_BYTES, Stream
from fl_sim.protocol.job import Job
from fl_sim.protocol.plan import RoundInfo
from fl_sim.utils import limits
from fl_sim.utils.errors import RunError

CHECK = ".check"
"""A zero that is masked like the rest, so that the server sees whether the masks cancel."""
_RESOLUTION = 2.0**-28
_OVERFLOW = "has changed too much to be masked without overflow; a lower `lr` may help"


def round_context(job: Job, round_info: RoundInfo, received: Tensors) -> str:
    """Hash a round's terms and weights, from which its pairwise masks are derived.

    No two uploads may be encoded with one context. `job` is as the server sent it.

    Sites that got other weights or settings have another context, so their masks do not cancel.
    Otherwise the server could make all sites but one learn nothing, and read that one's update in
    the sum.
    """
    header = (
        job.run_id,
        job.terms(),
        job.settings.rounds,
        round_info.round,
        round_info.phase,
        "train",
    )
    content = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name in sorted(received):
        content.update(json.dumps([name, received[name].shape]).encode())
        content.update(np.ascontiguousarray(received[name]).data)
    return content.hexdigest()


def encode_upload(
    upload: Tensors,
    received: Tensors,
    weight: int,
    client: str,
    secrets: Mapping[str, bytes],
    context: str,
    may_fail: bool = True,
) -> dict[str, np.ndarray]:
    """Encode the weighted update in fixed point, and add the pairwise masks.

    `secrets` holds the secret that is shared with each other site, and `context` is the result of
    `round_context`.

    An update that is too large raises a FloatingPointError. Without `may_fail`, it is replaced by
    random numbers instead, and only the sum of CHECK tells the server.
    """
    try:
        result = _fixed_point(upload, received, weight, sites=len(secrets) + 1)
        result[CHECK] = np.zeros(1, np.uint64)
    except FloatingPointError:
        if may_fail:
            raise
        filler = Stream(os.urandom(KEY_BYTES))  # zeros would expose the other sites' sum
        result = {name: filler.words(*tensor.shape).copy() for name, tensor in upload.items()}
        result[CHECK] = np.ones(1, np.uint64)
    result = dict(sorted(result.items()))
    for other, secret in secrets.items():
        stream = Stream(HKDF(SHA256(), KEY_BYTES, None, context.encode()).derive(secret))
        apply = np.add if client < other else np.subtract
        for words in result.values():
            apply(words, stream.words(*words.shape), out=words)
    return result


def _fixed_point(
    upload: Tensors, received: Tensors, weight: int, sites: int
) -> dict[str, np.ndarray]:
    result = {}
    for name, tensor in sorted(upload.items()):
        with np.errstate(invalid="ignore"):
            change = np.subtract(tensor, received.get(name, 0), dtype=np.float64)
        units = np.asarray(np.rint(change * (weight / _RESOLUTION)))
        if not np.abs(units).max(initial=0) < 2.0**63 / sites:
            raise FloatingPointError(f"its {name} {_OVERFLOW}")
        result[name] = units.astype(np.int64).view(np.uint64)
    return result


def decode_sum(uploads: Iterable[Tensors]) -> dict[str, np.ndarray]:
    """Return the sum of the weighted updates. It is exact, whatever the masks and the order."""
    sums: dict[str, np.ndarray] = {}
    for upload in uploads:
        for name, words in upload.items():
            total = sums.setdefault(name, np.zeros(words.shape, np.uint64))
            np.add(total, words, out=total)
    check = int(sums.pop(CHECK)[0])
    if 0 < check <= limits.CLIENTS:
        raise FloatingPointError(f"a site's update {_OVERFLOW}")
    if check:
        raise RunError("the sites' masks do not cancel, so they differ in their keys or weights.")
    return {name: np.asarray(total.view(np.int64) * _RESOLUTION) for name, total in sums.items()}
