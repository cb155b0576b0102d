"""Encoding tables of counts as text. Most entries are 0, so the tables are compressed."""

import base64
import math
import zlib
from collections.abc import Mapping

import numpy as np

Counts = dict[str, np.ndarray]


def pack_counts(counts: Counts) -> dict[str, str]:
    return {
        name: base64.b64encode(zlib.compress(table.astype("<u8").tobytes())).decode()
        for name, table in counts.items()
    }


def unpack_counts(packed: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]]) -> Counts:
    """Decode the tables, and raise a ValueError unless each has its shape."""
    counts = {}
    for name, text in packed.items():
        try:
            # Without a limit, a few compressed bytes could fill the memory.
            max_bytes = 8 * math.prod(shapes[name]) + 1
            raw = zlib.decompressobj().decompress(base64.b64decode(text), max_bytes)
            counts[name] = np.frombuffer(raw, "<u8").reshape(shapes[name]).astype(np.int64)
        except (KeyError, ValueError, zlib.error) as error:
            raise ValueError(f"its sums are unreadable ({error})") from error
    return counts
