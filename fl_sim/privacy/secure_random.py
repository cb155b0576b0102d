"""Randomness that the server cannot predict: ChaCha20, under a key of 256 bits."""

import hashlib
import json
import math

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

KEY_BYTES = 32


def simulated_secret(seed: int, *purpose: str | int) -> bytes:
    """Derive a secret from the seed, so that a simulation repeats. The seed reveals it."""
    return hashlib.sha256(json.dumps(["secret", seed, *purpose]).encode()).digest()


class Stream:
    """A cryptographically secure stream of random numbers."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()

    def words(self, *shape: int) -> np.ndarray:
        """Draw unsigned 64-bit integers."""
        return np.frombuffer(self._cipher.update(bytes(8 * math.prod(shape))), "<u8").reshape(shape)

    def uniform(self, *shape: int) -> np.ndarray:
        """Draw numbers that are strictly between 0 and 1."""
        return np.asarray(((self.words(*shape) >> np.uint64(12)) + 0.5) * 2.0**-52)

    def normal(self, *shape: int) -> np.ndarray:
        from scipy.special import ndtri  # secure aggregation alone needs no SciPy

        return np.asarray(ndtri(self.uniform(*shape)))

    def generator(self) -> np.random.Generator:
        """Seed a NumPy generator, for draws that need only be independent of the run's seed.

        Augmentation is one example.
        """
        return np.random.default_rng(self.words(4))
