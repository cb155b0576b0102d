"""Internal: heuristic checks of the data, and of how it was read."""
