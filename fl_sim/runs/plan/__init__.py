"""Internal: all that is checked and decided before a run starts."""
