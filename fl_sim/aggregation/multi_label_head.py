"""The closed-form head for multi-label tasks: one two-class linear discriminant for each label.

The sums and the counts have a row for each label, and a last row for all the images.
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
        self, tensors: Tensors, features: np.ndarray, labels: np.ndarray, own_counts: np.ndarray
    ) -> Tensors:
        z = features.astype(np.float64)
        is_known = is_learned(tensors["log_prior"])
        _, temperatures, smoothings = self.grid
        priors = np.array(
            [self.own_log_prior(tensors, own_counts, smoothing) for smoothing in smoothings]
        )
        losses = np.zeros(tuple(map(len, self.grid)))
        for row, head in enumerate(tensors["candidates"]):
            logits = z @ head[:, :-1].T + head[:, -1]
            for column, temperature in enumerate(temperatures):
                wrong_log_odds = (1 - 2 * labels) * (logits / temperature + priors[:, None])
                cross_entropy = np.logaddexp(0, wrong_log_odds[..., is_known])
                losses[row, column] = cross_entropy.sum(axis=(1, 2))
        return {"losses": losses}

    def own_log_prior(self, tensors: Tensors, counts: np.ndarray, smoothing: float) -> np.ndarray:
        if self.prior != "own":
            return tensors["log_prior"]
        odds = (counts[:-1] + smoothing) / (counts[-1] - counts[:-1] + smoothing)
        return np.where(is_learned(tensors["log_prior"]), np.log(odds), tensors["log_prior"])

    def _log_prior(self, counts: np.ndarray) -> np.ndarray:
        """Compute each label's log odds. One that no training image has is never predicted."""
        positives = counts[:-1]
        negatives = counts[-1] - positives
        log_odds = np.log(positives.clip(1) / negatives.clip(1))
        return np.select([positives < 0.5, negatives < 0.5], [NEVER, -NEVER], log_odds)

    def _heads_by_shrinkage(
        self, products: np.ndarray, sums: np.ndarray, counts: np.ndarray
    ) -> np.ndarray:
        """Solve for every label's discriminant at each shrinkage.

        A label's within-class covariance is the total covariance minus a term of rank one. So one
        eigendecomposition serves them all, by the Sherman-Morrison formula.
        """
        total = counts[-1]
        positives = counts[:-1, None]
        negatives = total - positives
        mean = sums[-1] / total
        positive_means = sums[:-1] / positives.clip(1)
        negative_means = (sums[-1] - sums[:-1]) / negatives.clip(1)
        values, vectors = np.linalg.eigh(products / total - np.outer(mean, mean))

        # In the eigenbasis, a label's term of rank one is `balance * outer(gap, gap)`.
        has_both = np.minimum(positives, negatives) > 0.5
        gaps = (positive_means - negative_means) @ vectors * has_both
        balance = positives * negatives / total**2
        within_trace = values.sum() - balance * (gaps**2).sum(axis=1, keepdims=True)
        least_target = max(1e-6 * np.trace(products) / total / len(values), 1e-30)
        target = (within_trace / len(values)).clip(least_target)

        heads = []
        for shrinkage in self.grid[0]:
            directions = gaps / ((1 - shrinkage) * values.clip(0) + shrinkage * target)
            distances = (directions * gaps).sum(axis=1, keepdims=True)
            denominator = 1 - (1 - shrinkage) * balance * distances
            weights = directions / denominator.clip(1e-9) @ vectors.T
            bias = -(weights * (positive_means + negative_means)).sum(axis=1) / 2
            heads.append(np.column_stack([weights, bias]))
        return np.stack(heads)
