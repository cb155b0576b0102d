"""Internal: `fl-sim compare`, a sweep that chooses its own cells and answers in sentences."""
