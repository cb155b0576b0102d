"""Writing a source's images into a cache's folder."""

import hashlib
import math
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO

import numpy as np

from fl_sim.data.decoding.slices import spacing_of_slices
from fl_sim.data.mask_store import write_masks
from fl_sim.data.sources.listing import Listing, Source
from fl_sim.io.files import restrict_to_owner, sync, write_json
from fl_sim.io.tensors import save_tensors
from fl_sim.utils.errors import InputError

PIXELS_FILE = "pixels.u8"
BAGS_FILE = "bags.u8"
INDEX_FILE = "index.safetensors"
COLUMNS_FILE = "columns.json"
LABEL_MATRIX_KEY = "findings"


def image_digest(pixels: bytes | memoryview) -> bytes:
    return hashlib.sha256(pixels).digest()[:8]


def write_cache(source: Source, folder: Path) -> None:
    listing, chunks = source.read()
    restrict_to_owner(folder)
    write = _write_images if listing.examples == "image" else _write_bags
    index, image_shape = write(folder, map(np.ascontiguousarray, chunks), len(listing.labels))
    write_json(folder / COLUMNS_FILE, listing.columns)
    index |= {"labels": listing.labels.astype(np.int64), "splits": listing.splits.astype(np.int64)}
    if listing.label_matrix is not None:
        index[LABEL_MATRIX_KEY] = listing.label_matrix
    if listing.sizes is not None:
        index["sizes"] = listing.sizes
    if listing.masks is not None:
        index |= write_masks(folder, listing.masks) | _geometry(listing)
    metadata = {
        "resized": listing.sizes is not None,
        "left_out": listing.left_out,
        "shape": [len(listing.labels), *image_shape],
        "examples": listing.examples,
        "volumes": listing.volumes.model_dump() if listing.volumes else None,
        "classes": listing.classes,
        "diagnostics": list(map(asdict, listing.diagnostics)),
        "official_splits": source.official_splits,
    }
    save_tensors(folder / INDEX_FILE, index, metadata)  # last: it marks the cache as complete


Written = tuple[dict[str, np.ndarray], tuple[int, ...]]
"""Some arrays for the index, and the shape of one image."""


def _write_images(folder: Path, chunks: Iterator[np.ndarray], examples: int) -> Written:
    digests = bytearray()
    with _appending(folder / PIXELS_FILE) as file:
        for chunk in chunks:
            if not digests:
                _require_room(folder, examples * math.prod(chunk.shape[1:]))
            file.write(chunk.ravel().data)
            for image in chunk:
                digests += image_digest(image.data)
    return {"digests": np.frombuffer(digests, "<i8")}, chunk.shape[1:]


def _write_bags(folder: Path, bags: Iterator[np.ndarray], examples: int) -> Written:
    digests, starts, smallest = bytearray(), [0], sys.maxsize
    with _appending(folder / PIXELS_FILE) as middles, _appending(folder / BAGS_FILE) as file:
        for bag in filter(len, bags):
            # Bags differ in size, so this takes those to come for half the smallest so far.
            smallest = min(smallest, bag.nbytes)
            _require_room(folder, bag.nbytes + smallest * max(0, examples - len(starts)) // 2)
            file.write(bag.ravel().data)
            middles.write(bag[len(bag) // 2].ravel().data)
            digests += image_digest(bag.data)
            starts.append(starts[-1] + len(bag))
    return {"digests": np.frombuffer(digests, "<i8"), "bag_starts": np.array(starts)}, bag.shape[1:]


@contextmanager
def _appending(path: Path) -> Iterator[IO[bytes]]:
    """Open a new file of pixels. It is not mapped, so that memory stays flat as it grows."""
    path.touch(0o600)
    with path.open("wb") as file:
        yield file
    sync(path)


def _geometry(listing: Listing) -> dict[str, np.ndarray]:
    """Give what distances in volumes need, if the examples are volumes."""
    slicings = [(one.grid.canonical().spacing, one.axis) for one in listing.traits if one.grid]
    if not slicings:
        return {}
    spacings = np.array([spacing_of_slices(*slicing) for slicing in slicings])
    return {"spacings": spacings, "slice_axes": np.array([axis for _, axis in slicings])}


def _require_room(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise InputError(
            f"the decoded images need {size / 2**30:,.2f} GiB, and {folder.parents[1]} has "
            f"{free / 2**30:,.2f} GiB free. Point `cache-dir` to a larger disk, or lower "
            "`image-size`."
        )
