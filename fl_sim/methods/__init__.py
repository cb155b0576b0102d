"""Internal: one file per method, and the machinery that runs one. No Flower."""
