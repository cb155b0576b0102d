"""Internal: commands that make several runs and report on them together."""
