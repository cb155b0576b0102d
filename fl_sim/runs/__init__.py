"""Internal: planning a run, and the folder that records it."""
