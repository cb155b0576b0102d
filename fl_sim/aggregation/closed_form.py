"""The head that the clients' summed statistics determine. It is the pooled one, whatever the split.

Tensors are named within the model's part `closed_form`. A head has its bias as a last column.
"""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field
from threadpoolctl import threadpool_limits

from fl_sim.aggregation.aggregator import Aggregator, Update
from fl_sim.aggregation.uploads import Uploads
from fl_sim.io.tensors import Tensors
from fl_sim.settings.fields import Settings
from fl_sim.settings.values import Positive, Real

PART = "closed_form"

_SHRINKAGES = (0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)
_TEMPERATURES = tuple(2 ** (step / 2) for step in range(-10, 17))
_SMOOTHINGS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_UNVALIDATED = (0.5, 1.0, 0.3)
# The logit of a class with no training image. The others' mean is 0, so it never wins.
NEVER = -30.0


@dataclass(frozen=True)
class ClosedFormHead:
    rule: Literal["discriminant", "ridge"] = "discriminant"
    shrinkage: Annotated[Real, Field(gt=0, le=1)] | None = None
    temperature: Positive | None = None
    """Like `shrinkage` and `smoothing`, it is chosen on validation data unless it is given."""
    prior: Literal["federation", "own", "none"] | None = None
    """By default the federation's, or none under balanced `class-weights`."""
    smoothing: Positive | None = None
    """The images that a client's own prior adds to each class."""

    sent: ClassVar[dict[str, tuple[str, ...]]] = {
        "statistics": ("products", "sums", "counts"),
        "losses": ("losses",),
    }

    @classmethod
    def of(cls, settings: Settings) -> Self:
        given = settings.method_args if settings.method == "closed-form" else {}
        prior = "none" if settings.class_weights == "balanced" else "federation"
        arguments: dict[str, Any] = {"prior": prior, **given}
        return cls(**arguments)

    @property
    def grid(self) -> tuple[tuple[float, ...], ...]:
        """Shrinkages, temperatures and smoothings."""
        smoothings = _SMOOTHINGS if self.prior == "own" else _UNVALIDATED[2:]
        given = self.shrinkage, self.temperature, self.smoothing
        options = _SHRINKAGES, _TEMPERATURES, smoothings
        return tuple((one,) if one else many for one, many in zip(given, options, strict=True))

    @property
    def validates(self) -> bool:
        return any(len(axis) > 1 for axis in self.grid)

    def shapes(self, classes: int, width: int) -> dict[str, tuple[int, ...]]:
        return {
            "products": (width, width),
            "sums": (classes, width),
            "counts": (classes,),
            "candidates": (len(self.grid[0]), classes, width + 1),
            "log_prior": (classes,),
            "losses": tuple(map(len, self.grid)),
            "choice": (3,),
            "head": (classes, width + 1),
        }

    def statistics(self, features: np.ndarray, labels: np.ndarray, classes: int) -> Tensors:
        z, sums = features.astype(np.float64), np.zeros((classes, features.shape[1]))
        np.add.at(sums, labels, z)
        return {"products": z.T @ z, "sums": sums, "counts": self.counts(labels, classes)}

    def counts(self, labels: np.ndarray, classes: int) -> np.ndarray:
        return np.bincount(labels, minlength=classes)

    def losses(
        self, held: Tensors, features: np.ndarray, labels: np.ndarray, own_counts: np.ndarray
    ) -> Tensors:
        """Summed over a client's validation images, at each point of the grid.

        They are taken with a prior even if the head gets none, or they would not measure its fit.
        """
        known = held["log_prior"][labels] > NEVER
        z, labels = features[known].astype(np.float64), labels[known]
        _, temperatures, smoothings = self.grid
        priors = [self.own_log_prior(held, own_counts, smoothing) for smoothing in smoothings]
        losses = np.zeros(tuple(map(len, self.grid)))
        for row, candidate in enumerate(held["candidates"]):
            logits = z @ candidate[:, :-1].T + candidate[:, -1]
            for column, temperature in enumerate(temperatures):
                shifted = logits / temperature + np.array(priors)[:, None]
                shifted -= shifted.max(axis=2, keepdims=True)
                true = shifted[:, np.arange(len(labels)), labels]
                losses[row, column] = (np.log(np.exp(shifted).sum(axis=2)) - true).sum(axis=1)
        return {"losses": losses}

    def own_log_prior(self, held: Tensors, counts: np.ndarray, smoothing: float) -> np.ndarray:
        if self.prior != "own":
            return held["log_prior"]
        smoothed = np.log((counts + smoothing) / (counts + smoothing).sum())
        return np.where(held["log_prior"] > NEVER, smoothed, NEVER)

    def solved(self, held: Tensors, step: str) -> Tensors:
        """What follows once the sums of the step's tensors are in `held`."""
        held = {name: tensor.astype(np.float64) for name, tensor in held.items()}
        if step == "statistics":
            held["log_prior"] = self._log_prior(held["counts"])
            held["candidates"] = self._candidates(held["products"], held["sums"], held["counts"])
        if held["losses"].any():
            place = np.unravel_index(held["losses"].argmin(), held["losses"].shape)
        else:
            # The ridge rule's logits are small, and at that temperature the prior would drown them.
            shrinkage, temperature, smoothing = _UNVALIDATED
            guess = shrinkage, 0 if self.rule == "ridge" else temperature, smoothing
            place = tuple(
                np.abs(np.subtract(axis, usual)).argmin()
                for axis, usual in zip(self.grid, guess, strict=True)
            )
        held["choice"] = np.array([axis[at] for axis, at in zip(self.grid, place, strict=True)])
        held["head"] = held["candidates"][place[0]] / held["choice"][1]
        prior = held["log_prior"]
        held["head"][:, -1] += (
            np.where(is_learned(prior), 0, prior) if self.prior == "none" else prior
        )
        return {name: tensor.astype(np.float32) for name, tensor in held.items()}

    def _log_prior(self, counts: np.ndarray) -> np.ndarray:
        shares = counts / counts.sum()
        return np.where(shares > 0, np.log(shares.clip(1e-300)), NEVER)

    def _candidates(self, products: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """One eigendecomposition serves every shrinkage."""
        means = sums / counts.clip(1)[:, None]
        discriminates = self.rule == "discriminant"
        spread = (products - discriminates * (sums.T @ means)) / counts.sum()
        values, vectors = np.linalg.eigh(spread)
        # With one image to a class there is no spread, and the nearest mean decides.
        floor = max(values.mean(), 1e-6 * np.trace(products) / counts.sum() / len(values), 1e-30)
        heads = []
        for shrinkage in self.grid[0]:
            shrunk = (1 - shrinkage) * values.clip(0) + shrinkage * floor
            weights = (means @ vectors / shrunk) @ vectors.T
            if discriminates:
                bias = -(weights * means).sum(axis=1) / 2
            else:
                weights /= np.linalg.norm(weights, axis=1, keepdims=True).clip(1e-30)
                bias = np.zeros(len(weights))
            head = np.column_stack([weights, bias])
            # What all the classes have in common moves no probability, and would cost precision.
            heads.append((head - head[counts > 0].mean(axis=0)) * (counts > 0)[:, None])
        return np.stack(heads)


@dataclass(frozen=True)
class ClosedFormAggregator(Aggregator):
    """It adds up the clients' statistics, and solves for the head that they determine."""

    head: ClosedFormHead
    step: str
    classifiers: tuple[tuple[str, str], ...]
    """The names of each classifier's weight and bias, which take the solution."""

    def update(self, state: Tensors, shared: Tensors, uploads: Uploads) -> Update:
        held = dict(within_part(shared))
        sums = {name: np.zeros(held[name].shape) for name in self.head.sent[self.step]}
        for upload in uploads:
            for name, tensor in within_part(upload.tensors).items():
                sums[name] += tensor
        with threadpool_limits(1):  # or the last bits would follow the number of cores
            solved = self.head.solved(held | sums, self.step)
        named = {f"{PART}.{name}": tensor for name, tensor in solved.items()}
        named |= as_classifiers(solved["head"], self.classifiers)
        return state, {name: named.get(name, old) for name, old in shared.items()}


def is_learned(log_prior: np.ndarray) -> np.ndarray:
    """False for a class that no training image has, or a finding that they all have."""
    return np.asarray(np.abs(log_prior) < -NEVER)


def within_part(tensors: Tensors) -> Tensors:
    prefix = f"{PART}."
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def as_classifiers(head: np.ndarray, names: tuple[tuple[str, str], ...]) -> dict[str, np.ndarray]:
    """A solved head, under the names of each classifier's weight and bias."""
    parts = np.ascontiguousarray(head[:, :-1]), np.ascontiguousarray(head[:, -1])
    return {name: part for pair in names for name, part in zip(pair, parts, strict=True)}
