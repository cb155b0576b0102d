"""Internal: a finished run's summary, evaluation results and warnings."""
