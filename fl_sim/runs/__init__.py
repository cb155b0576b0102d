"""Internal: one run, from its plan through its execution to its results."""
