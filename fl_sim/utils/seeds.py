"""Seeds derived from their purpose, so that neither order nor resuming changes any result."""

import hashlib
import json

import numpy as np


def digest(*parts: object) -> str:
    """Return a short, stable hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def derive_seed(seed: int, *purpose: str | int) -> int:
    return int(digest(seed, *purpose), 16) >> 1


def derive_rng(seed: int, *purpose: str | int) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, *purpose))
