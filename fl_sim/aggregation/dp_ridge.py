"""The closed-form head under `epsilon`: one release of noisy sums, and a ridge sized to them."""

import math
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from fl_sim.aggregation.closed_form import ClosedFormHead
from fl_sim.io.tensors import Tensors
from fl_sim.privacy.gaussian import add_noise, head_noise
from fl_sim.privacy.secure_random import Stream
from fl_sim.protocol.job import Job

SENSITIVITY = math.sqrt(2)


@dataclass(frozen=True)
class DpRidge(ClosedFormHead):
    """Ridge regression from sums with Gaussian noise.

    It has no bias, so normalizing an image's features, as its sums do, changes no prediction.
    """

    whole_deviation: float = 0
    """The standard deviation of all the noise that the guarantee needs."""
    shared_deviation: float = 0
    """The standard deviation of the noise that one client adds, unless it is in `whole_noise`."""
    total_deviation: float = 0
    """The standard deviation of the noise in the sum over the clients."""
    whole_noise: tuple[str, ...] = ()

    sent: ClassVar[dict[str, tuple[str, ...]]] = {"statistics": ("products", "sums")}

    @classmethod
    def for_job(cls, job: Job) -> Self:
        settings = job.settings
        parties = settings.clients if settings.scope == "federated" else 1
        whole = SENSITIVITY * head_noise(job)
        shared = whole / math.sqrt(parties) if settings.uses_secagg else whole
        adding_whole = min(len(job.whole_noise), parties)
        total_variance = adding_whole * whole**2 + (parties - adding_whole) * shared**2
        given = settings.method_args if settings.method == "closed-form" else {}
        return cls(
            rule="ridge",
            shrinkage=1.0,
            temperature=given.get("temperature", 1.0),
            prior="none",
            whole_deviation=whole,
            shared_deviation=shared,
            total_deviation=math.sqrt(total_variance),
            whole_noise=job.whole_noise,
        )

    def released(self, sums: Tensors, client: str, stream: Stream) -> Tensors:
        """Add the client's part of the noise to its sums."""
        deviation = self.whole_deviation if client in self.whole_noise else self.shared_deviation
        return {
            name: add_noise(exact, deviation, SENSITIVITY, stream) for name, exact in sums.items()
        }

    def solved(self, tensors: Tensors, step: str) -> Tensors:
        products = tensors["products"].astype(np.float64)
        values, vectors = np.linalg.eigh((products + products.T) / 2)
        ridge = 2 * self.total_deviation * math.sqrt(len(values))
        weights = (tensors["sums"] @ vectors / (values.clip(0) + ridge)) @ vectors.T
        weights /= np.linalg.norm(weights, axis=1, keepdims=True) * (self.temperature or 1)
        solved = {**tensors, "head": np.column_stack([weights, np.zeros(len(weights))])}
        return {name: tensor.astype(np.float32) for name, tensor in solved.items()}


def clipped_sums(features: np.ndarray, y: np.ndarray, units: np.ndarray) -> Tensors:
    """Sum z zᵀ and y zᵀ, clipped so that no unit moves the two by more than SENSITIVITY in all."""
    z = features.astype(np.float64)
    z[~np.isfinite(z).all(axis=1)] = 0
    z /= np.linalg.norm(z, axis=1, keepdims=True).clip(1e-30)
    scales = np.ones(len(z))
    unit_ends = np.bincount(units).cumsum()
    for rows in np.split(np.argsort(units, kind="stable"), unit_ends[:-1]):
        if len(rows) > 1:  # a single image is within the bound already
            norm = np.linalg.norm(np.hstack([z[rows], y[rows]]).T @ z[rows])
            scales[rows] = SENSITIVITY / max(float(norm), SENSITIVITY)
    scaled = z * scales[:, None]
    return {"products": z.T @ scaled, "sums": y.T @ scaled}
