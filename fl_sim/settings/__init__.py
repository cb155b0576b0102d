"""Internal: the settings' fields, and the flags, files and presets that give them."""
