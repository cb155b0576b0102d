"""Internal: the client's side of a round, and the storage of its private state."""
