"""Limits on input, set above real use and checked before memory is spent."""

IMAGE_PIXELS = 80_000_000
IMAGE_FILE_BYTES = 2**30
NPZ_BYTES = 32 * 2**30
TABLE_ROWS = 2_000_000
TEXT_FILE_BYTES = 2**29
CLASSES = 50_000
CLIENTS = 100_000
GRID_CELLS = 10_000
