"""Internal: sweeps, tables, plots and reports."""
