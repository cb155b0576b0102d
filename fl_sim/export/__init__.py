"""Internal: exporting a run's models, to be used without the run."""
