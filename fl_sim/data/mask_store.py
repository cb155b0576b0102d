"""A cache's masks, each compressed at its own resolution."""

import hashlib
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fl_sim.io.files import sync

MASKS_FILE = "masks.z"


def write_masks(folder: Path, by_example: Iterable[Sequence[np.ndarray]]) -> dict[str, np.ndarray]:
    """Write uint8 masks one after another, and return the arrays by which they are found."""
    ends, shapes, digests = [0], [], bytearray()
    (folder / MASKS_FILE).touch(0o600)
    with (folder / MASKS_FILE).open("wb") as file:
        for masks in by_example:
            digest = hashlib.sha256()
            for mask in masks:
                pixels = mask.tobytes()
                ends.append(ends[-1] + file.write(zlib.compress(pixels, level=1)))
                shapes.append(mask.shape)
                digest.update(pixels)
            digests += digest.digest()[:8]
    sync(folder / MASKS_FILE)
    return {
        "mask_ends": np.array(ends, np.int64),
        "mask_shapes": np.array(shapes, np.int64),
        "mask_digests": np.frombuffer(digests, "<i8"),
        "masks_checksum": _checksum(folder),
    }


def _checksum(folder: Path) -> np.ndarray:
    with (folder / MASKS_FILE).open("rb") as file:
        return np.frombuffer(hashlib.file_digest(file, "sha256").digest(), np.uint8)


@dataclass(frozen=True)
class MaskStore:
    """The masks of a cache's images. A pixel holds a position among the cache's classes."""

    folder: Path
    arrays: Mapping[str, np.ndarray]

    def __getitem__(self, image: int) -> np.ndarray:
        start, end = self.arrays["mask_ends"][image : image + 2].tolist()
        packed = np.fromfile(self.folder / MASKS_FILE, np.uint8, end - start, offset=start)
        pixels = np.frombuffer(zlib.decompress(packed.data), np.uint8)
        return pixels.reshape(self.arrays["mask_shapes"][image])

    def resized(self, image: int, size: tuple[int, int]) -> np.ndarray:
        """Take the nearest pixel's label, since a mean of two labels would be a third."""
        mask = self[image]
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new)
            for old, new in zip(mask.shape, size, strict=True)
        )
        return np.asarray(mask[rows[:, None], columns])

    @property
    def digests(self) -> np.ndarray:
        """A hash of each example's masks."""
        return self.arrays["mask_digests"]

    def is_intact(self) -> bool:
        return np.array_equal(_checksum(self.folder), self.arrays["masks_checksum"])
