"""Internal: the pages and plots of runs and of data."""
