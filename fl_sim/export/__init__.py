"""Internal: standalone models, to take home from a run."""
