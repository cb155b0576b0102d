"""Limits on input, set above real use and checked before memory is spent."""

IMAGE_PIXELS = 80_000_000
IMAGE_FILE_BYTES = 2**30
VOLUME_VOXELS = 2**29  # of all channels together
NPZ_BYTES = 32 * 2**30
TABLE_ROWS = 2_000_000
TABLE_CELLS = 100_000_000
TEXT_FILE_BYTES = 2**29
LABEL_MATRIX_CELLS = 2**30
CLASSES = 50_000
STRUCTURES = 127  # in a set of masks
BAG_IMAGES = 10_000
SAMPLED_IMAGES = 8  # of one bag, in a training step that runs the whole network
CLIENTS = 100_000
GRID_CELLS = 10_000
SUBGROUP_COLUMNS = 50
SUBGROUPS = 100  # of one column
