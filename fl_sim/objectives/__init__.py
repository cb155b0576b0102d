"""Internal: what a model is asked to do: its targets, its loss and its scores."""
