"""Internal: scores with intervals, curves and thresholds, from images' results or from sums."""
