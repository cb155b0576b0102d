"""Describing a site's images by counts and histograms, which show no one image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fl_sim.data.selections import Selection
from fl_sim.protocol.queries import Cohort
from fl_sim.protocol.sums import Counts

SIZE_EDGES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
"""The inner edges of the bins of an image's longer side, in pixels."""
INTENSITY_BINS = 16
_SAMPLED_SIDE = 64
_CHUNK_BYTES = 2**22
_MAX_EMPTY_CLASSES = 100  # with more classes, those that a site lacks are not listed


@dataclass(frozen=True)
class CohortCounter:
    """Counts what each of some images contributes to a cohort table."""

    images: Selection
    classes: Sequence[str]

    @cached_property
    def class_members(self) -> list[np.ndarray]:
        """The positions in the image cache of each class's images."""
        indices, labels = self.images.of_each_class(self.classes)
        order = np.argsort(labels, kind="stable")
        ends = np.bincount(labels, minlength=len(self.classes)).cumsum()
        return np.split(indices[order], ends[:-1])

    @cached_property
    def size_members(self) -> list[np.ndarray]:
        """The same for each bin of sizes, or nothing if the sizes are not known."""
        sizes, indices = self.images.cache.original_sizes, self.images.indices
        if sizes is None:
            return []
        bins = np.searchsorted(SIZE_EDGES, sizes[indices].max(axis=1), side="right")
        return [indices[bins == number] for number in range(len(SIZE_EDGES) + 1)]

    @cached_property
    def _pixels(self) -> tuple[np.ndarray, np.ndarray]:
        """Each image's counts of pixels in the bins of grey levels, and whether it is grey."""
        cache, indices = self.images.cache, self.images.indices
        step = max(1, max(cache.size) // _SAMPLED_SIDE)
        histograms = np.zeros((len(indices), INTENSITY_BINS), np.int64)
        is_grey = np.zeros(len(indices), bool)
        chunk = max(1, _CHUNK_BYTES // math.prod(cache.shape[1:]))
        for start in range(0, len(indices), chunk):
            rows = slice(start, start + chunk)
            pixels = cache.read_pixels(indices[rows])[:, ::step, ::step]
            is_grey[rows] = (pixels == pixels[..., :1]).all(axis=(1, 2, 3))
            bins = pixels.reshape(len(pixels), -1) // (256 // INTENSITY_BINS)
            histograms[rows] = [np.bincount(image, minlength=INTENSITY_BINS) for image in bins]
        return histograms, is_grey

    @property
    def grey_members(self) -> np.ndarray:
        return np.asarray(self.images.indices[self._pixels[1]])

    def counts(self) -> Cohort:
        """Count the patients, the images and the classes, without reading a pixel."""
        has_patients = "group" in self.images.cache.columns
        counts = np.bincount(
            self.images.of_each_class(self.classes)[1], minlength=len(self.classes)
        )
        shown = np.flatnonzero(counts) if len(counts) > _MAX_EMPTY_CLASSES else range(len(counts))
        return Cohort(
            images=len(self.images),
            patients=len(np.unique(self.images.patients())) if has_patients else None,
            classes={self.classes[int(label)]: counts[label] for label in shown},
        )

    def exact(self) -> Cohort:
        """Add the sizes and the grey levels to the counts."""
        histogram = self._pixels[0].sum(axis=0)
        sizes = self.images.cache.original_sizes
        median = None
        if sizes is not None:
            median = tuple(np.quantile(sizes[self.images.indices], 0.5, 0, method="lower").tolist())
        update = {
            "sizes": tuple(map(len, self.size_members)),
            "median_size": median,
            "intensities": tuple((histogram / histogram.sum()).tolist()),
            "grey": len(self.grey_members),
        }
        return self.counts().model_copy(update=update)

    def by_unit(self) -> Counts:
        """Count so that a unit's images share a weight of 1. `table_scales` bounds each table."""
        _, units, images = np.unique(
            self.images.patients(), return_inverse=True, return_counts=True
        )
        weights = np.zeros(self.images.cache.shape[0])
        weights[self.images.indices] = 1 / images[units]
        histograms = self._pixels[0]
        shares = histograms / histograms.sum(axis=1, keepdims=True)
        sizes = [weights[members].sum() for members in self.size_members]
        return {
            "units": np.array([float(len(images))]),
            "classes": np.array([weights[members].sum() for members in self.class_members]),
            "sizes": np.array(sizes or [0.0] * (len(SIZE_EDGES) + 1)),
            "intensities": weights[self.images.indices] @ shares,
            "grey": np.array([weights[self.grey_members].sum()]),
        }


def table_scales(most_labels: int) -> dict[str, float]:
    """Bound the L2 norm of what one unit adds to each table, if an image has so many labels."""
    scales = dict.fromkeys(("units", "classes", "sizes", "intensities", "grey"), 1.0)
    return scales | {"classes": math.sqrt(most_labels)}


def from_noised(
    tables: dict[str, list[float]], noise: float, classes: Sequence[str], by_patient: bool
) -> Cohort:
    """Describe a site from its noised tables. Raise a ValueError or a KeyError unless they fit."""
    counts = {name: np.clip(table, 0, None) for name, table in tables.items()}
    rounded = {name: table.round().astype(int).tolist() for name, table in counts.items()}
    (units,), (grey,) = rounded["units"], rounded["grey"]
    return Cohort(
        images=None if by_patient else units,
        patients=units if by_patient else None,
        classes=dict(zip(classes, rounded["classes"], strict=True)),
        sizes=rounded["sizes"],
        intensities=counts["intensities"] / max(counts["intensities"].sum(), 1e-9),
        grey=grey,
        noise=noise * math.sqrt(len(tables)),
    )
