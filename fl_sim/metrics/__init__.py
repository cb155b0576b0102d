"""Internal: scores with intervals, curves and thresholds, from predictions or from counts."""
