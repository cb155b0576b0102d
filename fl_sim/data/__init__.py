"""Internal: reading, checking, caching and partitioning the images."""
