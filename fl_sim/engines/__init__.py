"""Internal: all that knows how Flower's and Ray's processes start and stop."""
