"""Internal: noise and its accounting, masks and their keys. None of it needs a model."""
