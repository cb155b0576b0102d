"""Internal: the aggregators with which the server combines uploads, one to a file."""
