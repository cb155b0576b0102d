"""Internal: the checks and decisions that are made before a run starts."""
