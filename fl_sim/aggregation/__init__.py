"""Internal: the server's rules, one to a file."""
