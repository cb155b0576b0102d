"""Internal: reading and writing files, tensors and tables, and locking folders."""
