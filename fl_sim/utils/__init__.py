"""Internal: errors, seeds, names, limits and the other helpers that every layer uses."""
