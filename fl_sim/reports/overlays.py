"""Masks drawn over their images: a true one as a tint, and a predicted one as an outline."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from fl_sim.data.cache import ImageCache
from fl_sim.data.decoding.masks import PALETTE
from fl_sim.data.selections import Selection
from fl_sim.metrics.mask_measurements import Measurements
from fl_sim.metrics.segmentation import DICE
from fl_sim.metrics.state import Predictions
from fl_sim.reports.page import Gallery, Part, picture_url

_SIDE = 224
_CASES = 8
_TINT = 0.35


def overlay(
    images: Selection,
    position: int,
    classes: Sequence[str],
    preview: tuple[int, np.ndarray] | None = None,
) -> Image.Image:
    """Draw one example in its own proportions. Of a bag, it takes the largest mask's image."""
    cache, example = images.cache, images.indices[position]
    rows = cache.images_of(example)
    if preview:
        row = rows[preview[0]]
    else:
        row = max(rows, key=lambda row: np.count_nonzero(images.mask(row, classes)))
    true = images.mask(row, classes)
    _, spacing = cache.slicing_of(example) or (None, (1, 1))
    height, width = np.multiply(true.shape, spacing[-2:])
    scale = _SIDE / max(height, width)
    size = max(1, round(scale * width)), max(1, round(scale * height))
    pixels = cache.read(np.array([row]))[0]
    picture = np.array(Image.fromarray(pixels).resize(size), float)
    true = _resized(true, size)
    picture[true > 0] += _TINT * (PALETTE[true] - picture)[true > 0]
    outlined = _resized(preview[1], size) if preview else true
    edge = _edges(outlined)
    picture[edge] = PALETTE[outlined[edge]]
    return Image.fromarray(picture.astype(np.uint8))


def _resized(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST))


def _edges(mask: np.ndarray) -> np.ndarray:
    padded = np.pad(mask, 1)
    neighbours = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    return np.asarray((mask > 0) & np.any([mask != other for other in neighbours], axis=0))


def mask_gallery(title: str, images: Selection, classes: Sequence[str]) -> Gallery:
    """Show some images with their true masks, taking each structure in turn."""
    has_class = images.label_matrix(classes)
    order = np.random.default_rng(0).permutation(len(images))
    of_each = [order[has_class[order, label] > 0][:1] for label in range(1, len(classes))]
    chosen = list(dict.fromkeys([*np.concatenate(of_each), *order[:_CASES]]))[:_CASES]
    pictures = [
        (images.cache.describe(images.indices[at]), picture_url(overlay(images, at, classes)))
        for at in chosen
    ]
    return Gallery(title, pictures, f"Training images, with their masks. {_legend(classes)}")


def _legend(classes: Sequence[str]) -> str:
    colours = ("green", "magenta", "cyan", "yellow", "orange", "blue")
    named = [f"{name} is {colour}" for name, colour in zip(classes[1:], colours, strict=False)]
    return f"The structure {', '.join(named)}."


def case_galleries(
    predictions: Predictions, cache: ImageCache, classes: Sequence[str]
) -> list[Part]:
    """Show the worst, typical and best cases by their Dice, and the largest false alarms."""
    masks, images = Measurements(predictions.logits), Selection(cache, predictions.indices)
    values, counts = DICE.scored(predictions)
    dice = values.sum(axis=1) / counts.sum(axis=1).clip(1)
    scored = np.flatnonzero(counts.any(axis=1))
    ranked = scored[np.argsort(dice[scored], kind="stable")]
    shown = max(1, min(_CASES, len(ranked) // 3))
    middle = (len(ranked) - shown) // 2
    false_area = (masks.predicted * (masks.true == 0)).sum(axis=1)
    alarms = np.argsort(-false_area, kind="stable")[: min(_CASES, np.count_nonzero(false_area))]
    groups = {
        "Worst": ranked[:shown],
        "Typical": ranked[middle : middle + shown],
        "Best": ranked[::-1][:shown],
        "Largest false alarms": alarms,
    }

    def picture(row: int) -> tuple[str, str]:
        score = f"Dice {dice[row]:.1f}" if counts[row].any() else "No structure"
        drawn = overlay(images, row, classes, masks.preview(row))
        return f"{score}\n{cache.describe(images.indices[row])}", picture_url(drawn)

    note = f"The true mask is tinted, and the predicted one is outlined. {_legend(classes)}"
    return [
        Gallery(title, list(map(picture, rows)), note)
        for title, rows in groups.items()
        if len(rows)
    ]
