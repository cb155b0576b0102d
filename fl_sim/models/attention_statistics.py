"""Statistics of how A2XP's mixer weighs its experts, which describe no single image."""

import numpy as np

HISTOGRAM_BINS = 40
_MIN_IMAGES = 10


def describe_attention(weights: np.ndarray) -> dict[str, list[float]]:
    """Summarize (images, experts) weights, after scaling each image's to an L1 norm of 1."""
    if len(weights) < _MIN_IMAGES:
        return {}
    shares = weights / np.abs(weights).sum(axis=1, keepdims=True).clip(min=1e-12)
    histograms = {}
    for expert, column in enumerate(shares.T):
        counts, _ = np.histogram(column, HISTOGRAM_BINS, (-1, 1))
        histograms[f"histogram.{expert}"] = counts.astype(float).tolist()
    return {
        **histograms,
        "mean_size": [float(np.abs(weights).mean())],
        "anova": repeated_measures_anova(shares),
    }


def repeated_measures_anova(table: np.ndarray) -> list[float]:
    """Test whether the columns differ, with a subject in each row. Return [F, p], or else []."""
    from scipy.special import fdtrc

    subjects, conditions = table.shape
    effects = table.mean(axis=0) - table.mean()
    residuals = table - table.mean(axis=1, keepdims=True) - effects
    if conditions < 2 or np.square(residuals).sum() < 1e-12:
        return []
    effect_df = conditions - 1
    residual_df = (conditions - 1) * (subjects - 1)
    effect_variance = subjects * np.square(effects).sum() / effect_df
    residual_variance = np.square(residuals).sum() / residual_df
    f_ratio = effect_variance / residual_variance
    return [float(f_ratio), float(fdtrc(effect_df, residual_df, f_ratio))]
