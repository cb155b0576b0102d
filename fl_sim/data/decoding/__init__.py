"""Internal: reading one image file as 8-bit pixels."""
