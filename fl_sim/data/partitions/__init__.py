"""Internal: from labels and a seed to each client's indices. NumPy only."""
