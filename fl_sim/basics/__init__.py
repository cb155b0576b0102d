"""Internal: errors, seeds, limits and file formats that every layer uses."""
