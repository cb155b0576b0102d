"""Internal: grids of runs, and their tables."""
