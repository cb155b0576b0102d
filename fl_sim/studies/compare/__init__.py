"""Internal: `fl-sim compare`, a sweep that chooses its own runs and answers in sentences."""
