"""Internal: what a model is asked to do, with one file for each task."""
