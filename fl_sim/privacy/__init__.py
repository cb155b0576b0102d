"""Internal: differential privacy and secure aggregation. None of it needs a model."""
