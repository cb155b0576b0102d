"""A source made of image files, whether a folder or a manifest listed them."""

import hashlib
import os
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from fl_sim.basics import limits
from fl_sim.basics.errors import InputError
from fl_sim.basics.names import natural_order, unify
from fl_sim.data.decoding import Decoded, UnreadableImageError, decode
from fl_sim.data.listing import ImageFile, Listing, Source
from fl_sim.settings.fields import Settings

_CHUNK = 32
_THREADS = min(8, os.cpu_count() or 1)


@dataclass(frozen=True)
class Decoding:
    side: int
    bit_depth: int = 16
    shrink_to_fit: bool = False
    """Store at the images' own size if all are smaller than `side`."""
    interpolation: str = field(default="bilinear", repr=False)

    @classmethod
    def of(cls, settings: Settings, side: int, shrink_to_fit: bool = False) -> Self:
        return cls(side, settings.bit_depth, shrink_to_fit, settings.interpolation or "bilinear")

    @property
    def key(self) -> str:
        """What names a cache. Those that release 0.1.0 made are bilinear, and keep their names."""
        return repr(self) + self.interpolation.removeprefix("bilinear")


def own_side(longest: int, most: int) -> int:
    """The data's own size, up to `most`, as a multiple of 4 so that patches tile it."""
    return min(most, -(-longest // 4) * 4)


def read_image(file: ImageFile, bit_depth: int) -> Decoded:
    if file.size > limits.IMAGE_FILE_BYTES:
        raise UnreadableImageError(f"over the limit of {limits.IMAGE_FILE_BYTES >> 20} MiB")
    try:
        with file.open() as opened:
            return decode(opened, bit_depth)
    except (OSError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from error


def from_files(
    origin: Path,
    files: list[ImageFile],
    labels: list[str],
    splits: list[int],
    columns: dict[str, list[str]],
    notes: list[str],
    decoding: Decoding,
) -> Source:
    stamp = hashlib.sha256(repr((labels, splits, columns, notes)).encode())
    for file in files:
        stamp.update(repr((file.name, file.stamp)).encode())

    def read() -> tuple[Listing, Iterator[np.ndarray]]:
        names = unify(labels)
        classes = natural_order(set(names))
        code = {name: label for label, name in enumerate(classes)}
        listing = Listing(
            classes,
            np.array([code[name] for name in names]),
            np.array(splits),
            {"path": [file.name for file in files]} | {key: unify(v) for key, v in columns.items()},
            list(notes),
        )
        return listing, _decode_all(origin, files, decoding, listing.notes)

    return Source(stamp.hexdigest(), read)


def _stored_side(files: list[ImageFile], decoding: Decoding) -> int:
    if not decoding.shrink_to_fit:
        return decoding.side
    longest = 1
    for file in files:
        with suppress(UnreadableImageError):  # named later, with all the others
            longest = max(longest, *read_image(file, decoding.bit_depth).image.size)
        if longest >= decoding.side:
            break
    return own_side(longest, decoding.side)


def _decode_all(
    origin: Path, files: list[ImageFile], decoding: Decoding, notes: list[str]
) -> Iterator[np.ndarray]:
    problems: list[str] = []
    deep_peaks: list[int] = []

    def decode_chunk(start: int) -> np.ndarray:
        chunk = files[start : start + _CHUNK]
        pixels = np.zeros((len(chunk), side, side, 3), np.uint8)
        for row, file in enumerate(chunk):
            try:
                decoded = read_image(file, decoding.bit_depth)
            except UnreadableImageError as error:
                problems.append(f"{file.name}: {error}")
                continue
            pixels[row] = decoded.pixels(side, side, decoding.interpolation)
            if decoded.deep_peak is not None:
                deep_peaks.append(decoded.deep_peak)
        return pixels

    with warnings.catch_warnings(), ThreadPoolExecutor(_THREADS) as pool:
        warnings.simplefilter("ignore")  # odd metadata, and sizes that are refused here anyway
        side = _stored_side(files, decoding)
        starts = range(0, len(files), _CHUNK)
        for first in range(0, len(starts), _THREADS):  # a few chunks at a time, to bound memory
            yield from pool.map(decode_chunk, starts[first : first + _THREADS])
    if problems:
        raise InputError(
            f"{len(problems)} of the {len(files):,} images in {origin} cannot be read. "
            "Repair or remove:\n" + "\n".join(sorted(problems))
        )
    if deep_peaks and (bits := max(8, max(deep_peaks).bit_length())) < decoding.bit_depth - 1:
        notes.append(
            f"the 16-bit images peak at {max(deep_peaks)}, so they will be dark. "
            f"Set bit-depth = {bits} to use their whole range."
        )
