"""How A2XP's mixer weighs its experts in numbers that describe no single image."""

import numpy as np

HISTOGRAM_BINS = 40
_FEWEST_IMAGES = 10


def describe_attention(weights: np.ndarray) -> dict[str, list[float]]:
    """From (images, experts) weights. Each image's are normalized so that their sizes sum to 1."""
    if len(weights) < _FEWEST_IMAGES:
        return {}
    shares = weights / np.abs(weights).sum(axis=1, keepdims=True).clip(min=1e-12)
    histograms = {
        f"histogram.{expert}": np.histogram(column, HISTOGRAM_BINS, (-1, 1))[0]
        .astype(float)
        .tolist()
        for expert, column in enumerate(shares.T)
    }
    return {
        **histograms,
        "mean_size": [float(np.abs(weights).mean())],
        "anova": repeated_measures_anova(shares),
    }


def repeated_measures_anova(table: np.ndarray) -> list[float]:
    """F and p for a difference between the columns, each row being one subject; [] if undefined."""
    from scipy.special import fdtrc

    subjects, conditions = table.shape
    effects = table.mean(axis=0) - table.mean()
    residuals = table - table.mean(axis=1, keepdims=True) - effects
    if conditions < 2 or np.square(residuals).sum() < 1e-12:
        return []
    freedom, residual_freedom = conditions - 1, (conditions - 1) * (subjects - 1)
    ratio = (subjects * np.square(effects).sum() / freedom) / (
        np.square(residuals).sum() / residual_freedom
    )
    return [float(ratio), float(fdtrc(freedom, residual_freedom, ratio))]
