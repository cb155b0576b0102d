"""The closed-form head under `epsilon`: one release of noisy sums, and a ridge sized to them."""

import math
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from fl_sim.aggregation.closed_form import HeadRule
from fl_sim.basics.tensor_files import Tensors
from fl_sim.privacy.streams import Stream
from fl_sim.settings.fields import Settings

SENSITIVITY = math.sqrt(2)


def head_noise(settings: Settings) -> float:
    """As a multiple of the sensitivity. Any training afterwards gets about half the budget."""
    from fl_sim.privacy.accounting import noise_of_one_release  # most runs' servers need no SciPy

    whole = noise_of_one_release(settings.epsilon, settings.delta)
    return whole * (1 if settings.method == "closed-form" else math.sqrt(2))


@dataclass(frozen=True)
class PrivateRidge(HeadRule):
    """It has no bias, so scaling an image's features, as its sums do, changes no answer."""

    own_deviation: float = 0
    """Of the noise that one client adds."""
    total_deviation: float = 0

    sent: ClassVar[dict[str, tuple[str, ...]]] = {"statistics": ("products", "sums")}

    @classmethod
    def of(cls, settings: Settings) -> Self:
        parties = settings.clients if settings.scope == "federated" else 1
        own = SENSITIVITY * head_noise(settings) / math.sqrt(parties if settings.is_masked else 1)
        given = settings.method_args if settings.method == "closed-form" else {}
        temperature = given.get("temperature", 1.0)
        return cls("ridge", 1.0, temperature, "none", None, own, own * math.sqrt(parties))

    def released(
        self,
        features: np.ndarray,
        labels: np.ndarray,
        classes: int,
        units: np.ndarray,
        stream: Stream,
    ) -> Tensors:
        sums = clipped_sums(features, labels, classes, units)
        return {
            name: one + self.own_deviation * stream.normal(*one.shape) for name, one in sums.items()
        }

    def solved(self, held: Tensors, step: str) -> Tensors:
        products = held["products"].astype(np.float64)
        values, vectors = np.linalg.eigh((products + products.T) / 2)
        ridge = 2 * self.total_deviation * math.sqrt(len(values))
        weights = (held["sums"] @ vectors / (values.clip(0) + ridge)) @ vectors.T
        weights /= np.linalg.norm(weights, axis=1, keepdims=True) * (self.temperature or 1)
        solved = {**held, "head": np.column_stack([weights, np.zeros(len(weights))])}
        return {name: tensor.astype(np.float32) for name, tensor in solved.items()}


def clipped_sums(
    features: np.ndarray, labels: np.ndarray, classes: int, units: np.ndarray
) -> Tensors:
    """Of z zᵀ and y zᵀ. No unit moves the two together by more than SENSITIVITY."""
    z = np.nan_to_num(features.astype(np.float64), nan=0, posinf=0, neginf=0)
    z /= np.linalg.norm(z, axis=1, keepdims=True).clip(1e-30)
    # A finding is +1 or -1, so that a logit's sign calls it.
    y = np.eye(classes)[labels] if labels.ndim == 1 else (2.0 * labels - 1) / math.sqrt(classes)
    scales, sizes = np.ones(len(z)), np.bincount(units)
    for rows in np.split(np.argsort(units, kind="stable"), sizes.cumsum()[:-1]):
        if len(rows) > 1:
            length = np.linalg.norm(np.hstack([z[rows], y[rows]]).T @ z[rows])
            scales[rows] = SENSITIVITY / max(float(length), SENSITIVITY)
    scaled = z * scales[:, None]
    return {"products": z.T @ scaled, "sums": y.T @ scaled}
