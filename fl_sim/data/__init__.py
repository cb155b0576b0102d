"""Internal: sources of images, their cache, and batches from it."""
