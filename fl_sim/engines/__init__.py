"""Internal: starting and stopping Flower's and Ray's processes."""
