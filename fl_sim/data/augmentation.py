"""Augment a batch of uint8 images with random shifts and flips."""

import numpy as np


def augment(pixels: np.ndarray, kind: str, rng: np.random.Generator) -> np.ndarray:
    """Shift each image by up to an eighth of its size, and with `crop-flip` mirror half of them."""
    count, height, width, _ = pixels.shape

    def shifted_indices(length: int) -> np.ndarray:
        max_shift = max(1, length // 8)
        shifts = rng.integers(-max_shift, max_shift + 1, (count, 1))
        return (np.arange(length) + shifts).clip(0, length - 1)

    rows = shifted_indices(height)
    columns = shifted_indices(width)
    if kind == "crop-flip":
        columns = np.where(rng.random((count, 1)) < 0.5, columns[:, ::-1], columns)
    images = np.arange(count)
    augmented: np.ndarray = pixels[images[:, None, None], rows[:, :, None], columns[:, None, :]]
    return augmented
