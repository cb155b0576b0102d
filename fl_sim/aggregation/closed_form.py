"""A linear head that is solved from the clients' summed statistics, with no training.

It equals the head of the pooled data, however that is partitioned. Its tensors are buffers of the
model's submodule `closed_form`, and are named here without that prefix:

- `products`, `sums`, `counts`: the features' Gram matrix, their sum by class, and the class sizes.
- `candidates`: one head for each shrinkage. A head has its bias as a last column.
- `losses`: the validation loss at each point of the grid of hyperparameters.
- `choice`: the shrinkage, the temperature and the smoothing that were chosen.
- `log_prior`, `head`: the classes' log prior, and the solution.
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
# These are used if there is no validation data.
_DEFAULT_SHRINKAGE = 0.5
_DEFAULT_TEMPERATURE = 1.0
_DEFAULT_SMOOTHING = 0.3
# The logit of a class with no training image. The others' mean is 0, so it never wins.
NEVER = -30.0


@dataclass(frozen=True)
class ClosedFormHead:
    """Linear discriminant analysis or ridge regression on features, for one label to an image."""

    rule: Literal["discriminant", "ridge"] = "discriminant"
    shrinkage: Annotated[Real, Field(gt=0, le=1)] | None = None
    temperature: Positive | None = None
    """Like `shrinkage` and `smoothing`, it is chosen on validation data unless it is given."""
    prior: Literal["federation", "own", "none"] | None = None
    """Whose class frequencies the head uses: the federation's, or none with balanced weights."""
    smoothing: Positive | None = None
    """The pseudo-count that is added to each class in a client's own prior."""

    sent: ClassVar[dict[str, tuple[str, ...]]] = {
        "statistics": ("products", "sums", "counts"),
        "losses": ("losses",),
    }
    """The tensors that a client sends in each step."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        given = settings.method_args if settings.method == "closed-form" else {}
        prior = "none" if settings.class_weights == "balanced" else "federation"
        arguments: dict[str, Any] = {"prior": prior, **given}
        return cls(**arguments)

    @property
    def grid(self) -> tuple[tuple[float, ...], ...]:
        """The shrinkages, the temperatures and the smoothings to choose from."""
        smoothings = _SMOOTHINGS if self.prior == "own" else (_DEFAULT_SMOOTHING,)
        return (
            (self.shrinkage,) if self.shrinkage else _SHRINKAGES,
            (self.temperature,) if self.temperature else _TEMPERATURES,
            (self.smoothing,) if self.smoothing else smoothings,
        )

    @property
    def validates(self) -> bool:
        """Whether a hyperparameter is left to be chosen on validation data."""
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
        """Compute the sums that a client sends for its training images."""
        z = features.astype(np.float64)
        sums = np.zeros((classes, features.shape[1]))
        np.add.at(sums, labels, z)
        return {"products": z.T @ z, "sums": sums, "counts": self.counts(labels, classes)}

    def counts(self, labels: np.ndarray, classes: int) -> np.ndarray:
        return np.bincount(labels, minlength=classes)

    def losses(
        self, tensors: Tensors, features: np.ndarray, labels: np.ndarray, own_counts: np.ndarray
    ) -> Tensors:
        """Sum the loss over a client's validation images, at each point of the grid.

        The losses use a prior even if the head gets none, or they would not measure its fit.
        """
        has_known_class = tensors["log_prior"][labels] > NEVER
        z = features[has_known_class].astype(np.float64)
        labels = labels[has_known_class]
        _, temperatures, smoothings = self.grid
        priors = [self.own_log_prior(tensors, own_counts, smoothing) for smoothing in smoothings]
        losses = np.zeros(tuple(map(len, self.grid)))
        for row, head in enumerate(tensors["candidates"]):
            logits = z @ head[:, :-1].T + head[:, -1]
            for column, temperature in enumerate(temperatures):
                shifted = logits / temperature + np.array(priors)[:, None]
                shifted -= shifted.max(axis=2, keepdims=True)
                true_logits = shifted[:, np.arange(len(labels)), labels]
                cross_entropy = np.log(np.exp(shifted).sum(axis=2)) - true_logits
                losses[row, column] = cross_entropy.sum(axis=1)
        return {"losses": losses}

    def own_log_prior(self, tensors: Tensors, counts: np.ndarray, smoothing: float) -> np.ndarray:
        """Return the log prior that a client with these class counts uses."""
        if self.prior != "own":
            return tensors["log_prior"]
        smoothed = np.log((counts + smoothing) / (counts + smoothing).sum())
        return np.where(tensors["log_prior"] > NEVER, smoothed, NEVER)

    def solved(self, tensors: Tensors, step: str) -> Tensors:
        """Solve for the head, given tensors in which those of this step are summed over clients."""
        result = {name: tensor.astype(np.float64) for name, tensor in tensors.items()}
        if step == "statistics":
            result["log_prior"] = self._log_prior(result["counts"])
            result["candidates"] = self._heads_by_shrinkage(
                result["products"], result["sums"], result["counts"]
            )
        best = self._best_grid_point(result["losses"])
        result["choice"] = np.array([axis[i] for axis, i in zip(self.grid, best, strict=True)])
        temperature = result["choice"][1]
        result["head"] = result["candidates"][best[0]] / temperature
        log_prior = result["log_prior"]
        if self.prior == "none":
            log_prior = np.where(is_learned(log_prior), 0, log_prior)
        result["head"][:, -1] += log_prior
        return {name: tensor.astype(np.float32) for name, tensor in result.items()}

    def _best_grid_point(self, losses: np.ndarray) -> tuple[np.intp, ...]:
        """Index the lowest validation loss, or with no losses the point nearest the defaults."""
        if losses.any() and losses.min() < np.log(2):  # no validation image is wrong
            return self._least_confident_point(losses)
        if losses.any():
            return np.unravel_index(losses.argmin(), losses.shape)
        # Ridge logits are small, so at the default temperature the prior would drown them.
        temperature = 0 if self.rule == "ridge" else _DEFAULT_TEMPERATURE
        defaults = _DEFAULT_SHRINKAGE, temperature, _DEFAULT_SMOOTHING
        return tuple(
            np.abs(np.subtract(axis, default)).argmin()
            for axis, default in zip(self.grid, defaults, strict=True)
        )

    def _least_confident_point(self, losses: np.ndarray) -> tuple[np.intp, ...]:
        """Choose where the loss would fall for ever, and the lowest one would be wildly confident.

        As in Platt's scaling, n images that are all right justify a total loss of about 1.
        """
        shrinkages, temperatures, smoothings = self.grid

        def preference(point: np.ndarray) -> tuple[float, ...]:
            row, column, depth = point
            return (
                abs(shrinkages[row] - _DEFAULT_SHRINKAGE),
                -temperatures[column],
                abs(smoothings[depth] - _DEFAULT_SMOOTHING),
            )

        return tuple(min(np.argwhere(losses <= 1), key=preference))

    def _log_prior(self, counts: np.ndarray) -> np.ndarray:
        shares = counts / counts.sum()
        return np.where(shares > 0, np.log(shares.clip(1e-300)), NEVER)

    def _heads_by_shrinkage(
        self, products: np.ndarray, sums: np.ndarray, counts: np.ndarray
    ) -> np.ndarray:
        """Solve for a head at each shrinkage. One eigendecomposition serves them all."""
        means = sums / counts.clip(1)[:, None]
        is_discriminant = self.rule == "discriminant"
        scatter = products - sums.T @ means if is_discriminant else products
        values, vectors = np.linalg.eigh(scatter / counts.sum())
        # With one image to a class the covariance is zero, and the nearest mean decides.
        target = max(values.mean(), 1e-6 * np.trace(products) / counts.sum() / len(values), 1e-30)
        is_present = counts > 0
        heads = []
        for shrinkage in self.grid[0]:
            shrunk = (1 - shrinkage) * values.clip(0) + shrinkage * target
            weights = (means @ vectors / shrunk) @ vectors.T
            if is_discriminant:
                bias = -(weights * means).sum(axis=1) / 2
            else:
                weights /= np.linalg.norm(weights, axis=1, keepdims=True).clip(1e-30)
                bias = np.zeros(len(weights))
            head = np.column_stack([weights, bias])
            # What all the classes have in common moves no probability, and would cost precision.
            heads.append((head - head[is_present].mean(axis=0)) * is_present[:, None])
        return np.stack(heads)


@dataclass(frozen=True)
class ClosedFormAggregator(Aggregator):
    """An aggregator that adds up the clients' statistics, and solves for the head."""

    head: ClosedFormHead
    step: str
    classifiers: tuple[tuple[str, str], ...]
    """The names of each classifier's weight and bias, which take the solution."""

    def update(self, state: Tensors, shared: Tensors, uploads: Uploads) -> Update:
        current = dict(_closed_form_tensors(shared))
        sums = {name: np.zeros(current[name].shape) for name in self.head.sent[self.step]}
        for upload in uploads:
            for name, tensor in _closed_form_tensors(upload.tensors).items():
                sums[name] += tensor
        with threadpool_limits(1):  # or the last bits would follow the number of cores
            solved = self.head.solved(current | sums, self.step)
        named = {f"{PART}.{name}": tensor for name, tensor in solved.items()}
        named |= as_classifiers(solved["head"], self.classifiers)
        return state, {name: named.get(name, old) for name, old in shared.items()}


def is_learned(log_prior: np.ndarray) -> np.ndarray:
    """Mark the classes that can be learned.

    A class cannot be if no training image has it or, among several labels, if they all do.
    """
    return np.asarray(np.abs(log_prior) < -NEVER)


def _closed_form_tensors(tensors: Tensors) -> Tensors:
    """Select the tensors of the submodule `closed_form`, and drop that prefix from their names."""
    prefix = f"{PART}."
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def as_classifiers(head: np.ndarray, names: tuple[tuple[str, str], ...]) -> dict[str, np.ndarray]:
    """Split a solved head into a weight and a bias, under each classifier's names for them."""
    weight = np.ascontiguousarray(head[:, :-1])
    bias = np.ascontiguousarray(head[:, -1])
    tensors = {}
    for weight_name, bias_name in names:
        tensors[weight_name] = weight
        tensors[bias_name] = bias
    return tensors
