import numpy as np

FINDINGS = ("Edema", "Mass", "Nodule")


def drawn(count, seed):
    """Each finding is a bright band in its own rows."""
    rng = np.random.default_rng(seed)
    marks = rng.random((count, 3)) < (0.5, 0.35, 0.25)
    images = rng.integers(0, 100, (count, 8, 8, 3), np.uint8)
    images[:, :6] += (140 * marks.repeat(2, axis=1)).astype(np.uint8)[..., None, None]
    return images, marks


def joined(marks, separator="|"):
    return separator.join(np.array(FINDINGS)[marks])
