"""Internal: the settings, and the flags, files and presets that set them."""
