"""Internal: the methods' definitions, one to a file."""
