"""The closed-form head for several findings: for each, the discriminant of with against without.

The sums and the counts have one more row than there are findings, which is of all the images.
"""

from dataclasses import dataclass

import numpy as np

from fl_sim.aggregation.closed_form import NEVER, ClosedFormHead, is_learned
from fl_sim.io.tensors import Tensors


@dataclass(frozen=True)
class MultiLabelHead(ClosedFormHead):
    def shapes(self, classes: int, width: int) -> dict[str, tuple[int, ...]]:
        summed = {"sums": (classes + 1, width), "counts": (classes + 1,)}
        return super().shapes(classes, width) | summed

    def statistics(self, features: np.ndarray, labels: np.ndarray, classes: int) -> Tensors:
        z = features.astype(np.float64)
        sums = np.vstack([labels.T @ z, z.sum(axis=0)])
        return {"products": z.T @ z, "sums": sums, "counts": self.counts(labels, classes)}

    def counts(self, labels: np.ndarray, classes: int) -> np.ndarray:
        return np.append(np.count_nonzero(labels, axis=0), len(labels))

    def losses(
        self, held: Tensors, features: np.ndarray, labels: np.ndarray, own_counts: np.ndarray
    ) -> Tensors:
        z, known = features.astype(np.float64), is_learned(held["log_prior"])
        _, temperatures, smoothings = self.grid
        priors = np.array([self.own_log_prior(held, own_counts, one) for one in smoothings])
        losses = np.zeros(tuple(map(len, self.grid)))
        for row, candidate in enumerate(held["candidates"]):
            logits = z @ candidate[:, :-1].T + candidate[:, -1]
            for column, temperature in enumerate(temperatures):
                against = (1 - 2 * labels) * (logits / temperature + priors[:, None])
                losses[row, column] = np.logaddexp(0, against[..., known]).sum(axis=(1, 2))
        return {"losses": losses}

    def own_log_prior(self, held: Tensors, counts: np.ndarray, smoothing: float) -> np.ndarray:
        if self.prior != "own":
            return held["log_prior"]
        odds = (counts[:-1] + smoothing) / (counts[-1] - counts[:-1] + smoothing)
        return np.where(is_learned(held["log_prior"]), np.log(odds), held["log_prior"])

    def _log_prior(self, counts: np.ndarray) -> np.ndarray:
        """Log odds. A finding that no training image has is never called."""
        having, lacking = counts[:-1], counts[-1] - counts[:-1]
        odds = np.log(having.clip(1) / lacking.clip(1))
        return np.select([having < 0.5, lacking < 0.5], [NEVER, -NEVER], odds)

    def _candidates(self, products: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Each finding's spread is the whole one's less a term of rank one.

        So one eigendecomposition serves them all, by Sherman and Morrison's formula.
        """
        total, having = counts[-1], counts[:-1, None]
        lacking, mean = total - having, sums[-1] / total
        own, rest = sums[:-1] / having.clip(1), (sums[-1] - sums[:-1]) / lacking.clip(1)
        values, vectors = np.linalg.eigh(products / total - np.outer(mean, mean))
        gaps = (own - rest) @ vectors * (np.minimum(having, lacking) > 0.5)
        weight = having * lacking / total**2
        within = (values.sum() - weight * (gaps**2).sum(axis=1, keepdims=True)) / len(values)
        floor = within.clip(max(1e-6 * np.trace(products) / total / len(values), 1e-30))
        heads = []
        for shrinkage in self.grid[0]:
            solved = gaps / ((1 - shrinkage) * values.clip(0) + shrinkage * floor)
            left = 1 - (1 - shrinkage) * weight * (solved * gaps).sum(axis=1, keepdims=True)
            weights = solved / left.clip(1e-9) @ vectors.T
            heads.append(np.column_stack([weights, -(weights * (own + rest)).sum(axis=1) / 2]))
        return np.stack(heads)
