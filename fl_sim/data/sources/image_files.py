"""A source made of image files, whether a folder or a manifest listed them."""

import hashlib
import os
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from fl_sim.data.checks.pixels import Traits, about_pixels
from fl_sim.data.decoding.grey_levels import (
    Decoded,
    Greys,
    MissingDecoderError,
    NoPixelsError,
    UnreadableImageError,
)
from fl_sim.data.decoding.images import decode
from fl_sim.data.sources.columns import AWAITS_PATIENT_ID, NO_ID, is_unknown
from fl_sim.data.sources.label_reader import LabelReader
from fl_sim.data.sources.listing import Entries, ImageFile, Listing, Source
from fl_sim.settings.fields import Settings
from fl_sim.utils import limits
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError
from fl_sim.utils.names import natural_order, unify

_DECODER_VERSION = 2
"""It is raised when a file decodes to other pixels than before, so that no cache keeps those."""
_CHUNK = 32
_THREADS = min(8, os.cpu_count() or 1)
_MOST_SKIPPED = 0.02  # without a warning about the result

Outcome = Traits | UnreadableImageError


@dataclass(frozen=True)
class Decoding:
    side: int
    scaling: Greys
    shrink_to_fit: bool
    """Store at the images' own size if all are smaller than `side`."""
    interpolation: str

    @classmethod
    def of(cls, settings: Settings, side: int, shrink_to_fit: bool = False) -> Self:
        return cls(side, Greys.of(settings), shrink_to_fit, settings.interpolation or "bilinear")

    @property
    def key(self) -> str:
        """What names a cache. Those that release 0.1.0 made keep their names."""
        scaling = self.scaling
        return (
            f"Decoding(side={self.side}, bit_depth={scaling.bit_depth}, "
            f"shrink_to_fit={self.shrink_to_fit}){self.interpolation.removeprefix('bilinear')}"
        ) + (repr(scaling) if scaling.window or scaling.standard_dicom else "")


def own_side(longest: int, most: int) -> int:
    """The data's own size, up to `most`, as a multiple of 4 so that patches tile it."""
    return min(most, -(-longest // 4) * 4)


def read_image(file: ImageFile, scaling: Greys) -> Decoded:
    if file.size > limits.IMAGE_FILE_BYTES:
        raise UnreadableImageError(f"over the limit of {limits.IMAGE_FILE_BYTES >> 20} MiB")
    try:
        with file.open() as opened:
            return decode(opened, scaling)
    except (OSError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from error


def from_files(
    origin: Path, entries: Entries, decoding: Decoding, settings: Settings, reader: LabelReader
) -> Source:
    files = entries.files
    said = (_DECODER_VERSION, entries.labels, entries.splits, entries.columns, entries.left_out)
    stamp = hashlib.sha256(repr(said).encode())
    for file in files:
        stamp.update(repr((file.name, file.stamp)).encode())

    def chunks(listing: Listing) -> Iterator[np.ndarray]:
        outcomes: list[Outcome] = []
        yield from decode_all(files, decoding, outcomes)
        skipped = _skipped(origin, files, outcomes, settings.skip_unreadable)
        traits = {row: one for row, one in enumerate(outcomes) if isinstance(one, Traits)}
        if len(traits) < len(files):
            before = set(listing.classes)
            vars(listing).update(vars(_listing(entries, list(traits), reader)))
            if lost := len(before) - len(listing.classes):
                text = f"{lost} of the {len(before)} classes have no image that can be read."
                skipped.append(Diagnostic.warning("lost-classes", text))
        decoded = list(traits.values())
        if "group" in listing.columns:
            listing.columns["group"] = _groups(listing.columns, decoded)
        listing.diagnostics = skipped + about_pixels(
            listing, decoded, entries.diagnostics, settings
        )

    def read() -> tuple[Listing, Iterator[np.ndarray]]:
        listing = _listing(entries, range(len(files)), reader)
        return listing, chunks(listing)

    return Source(stamp.hexdigest(), read, diagnostics=entries.diagnostics)


def _listing(entries: Entries, rows: Sequence[int], reader: LabelReader) -> Listing:
    def of(values: Sequence[Any]) -> list[Any]:
        return [values[row] for row in rows]

    labels = [(own,) if isinstance(own, str) else own for own in of(entries.labels)]
    names = unify([name for own in labels for name in own])
    classes = natural_order(set(names))
    code = {name: label for label, name in enumerate(classes)}
    codes = (code[name] for name in names)
    by_image = [[next(codes) for _ in own] for own in labels]
    listing = reader.listing(classes, by_image, np.array(of(entries.splits)))
    listing.columns = {"path": [file.name for file in of(entries.files)]}
    listing.columns |= {key: unify(of(values)) for key, values in entries.columns.items()}
    listing.left_out = entries.left_out + len(entries.files) - len(rows)
    return listing


def _stored_side(files: list[ImageFile], decoding: Decoding) -> int:
    if not decoding.shrink_to_fit:
        return decoding.side
    longest = 1
    for file in files:
        with suppress(UnreadableImageError):  # named later, with all the others
            longest = max(longest, *read_image(file, decoding.scaling).image.size)
        if longest >= decoding.side:
            break
    return own_side(longest, decoding.side)


def decode_all(
    files: list[ImageFile], decoding: Decoding, outcomes: list[Outcome]
) -> Iterator[np.ndarray]:
    """The images that can be read. Each file adds one entry to `outcomes`."""

    def decode_chunk(start: int) -> tuple[np.ndarray, list[Outcome]]:
        images, own = [], list[Outcome]()
        for file in files[start : start + _CHUNK]:
            try:
                decoded = read_image(file, decoding.scaling)
            except UnreadableImageError as error:
                own.append(type(error)(str(error)))  # without the traceback, which holds the file
            else:
                images.append(decoded.pixels(side, side, decoding.interpolation))
                own.append(Traits.of(decoded))
        return np.array(images, np.uint8).reshape(-1, side, side, 3), own

    with warnings.catch_warnings(), ThreadPoolExecutor(_THREADS) as pool:
        warnings.simplefilter("ignore")  # odd metadata, and sizes that are refused here anyway
        side = _stored_side(files, decoding)
        starts = range(0, len(files), _CHUNK)
        for first in range(0, len(starts), _THREADS):  # a few chunks at a time, to bound memory
            for pixels, own in pool.map(decode_chunk, starts[first : first + _THREADS]):
                outcomes += own
                yield pixels


def _skipped(
    origin: Path, files: list[ImageFile], outcomes: list[Outcome], may_skip: bool
) -> list[Diagnostic]:
    """Notes on the files that gave no image, unless they must stop the run."""
    errors = [pair for pair in zip(files, outcomes, strict=True) if not isinstance(pair[1], Traits)]
    is_empty = len(errors) == len(files)
    damaged = [pair for pair in errors if is_empty or not isinstance(pair[1], NoPixelsError)]
    lines = "\n".join(sorted(f"{file.name}: {error}" for file, error in damaged))
    share = f"{len(damaged):,} of the {len(files):,} images"
    skippable = not is_empty and not any(isinstance(one, MissingDecoderError) for _, one in errors)
    if damaged and not (skippable and may_skip):
        remedy = ". Repair or remove them, or set `skip-unreadable`" if skippable else ""
        raise InputError(f"{share} in {origin} cannot be read{remedy}:\n{lines}")
    found = []
    if len(errors) > len(damaged):
        text = f"skipped {len(errors) - len(damaged):,} DICOM files that hold no image."
        found.append(Diagnostic.note("no-pixels", text))
    if damaged:
        text = f"skipped {share}, which cannot be read:\n{lines}"
        found.append(Diagnostic.note("unreadable", text))
    if len(damaged) > _MOST_SKIPPED * len(files):
        text = f"{share} cannot be read and are left out, so the rest may not be typical."
        found.append(Diagnostic.warning("many-unreadable", text))
    return found


def _groups(columns: dict[str, list[str]], traits: list[Traits]) -> list[str]:
    """Put in DICOM's PatientID where it is awaited, and give an image with no id its own group."""
    groups = columns["group"]
    if any(AWAITS_PATIENT_ID in group for group in groups):
        ids = ["" if is_unknown(one.patient) else one.patient for one in traits]
        if not any(ids):
            raise InputError(
                "`columns` takes the group from DICOM's PatientID, and no image has one."
            )
        if len(set(ids)) == 1:
            raise InputError(
                "every image has the same PatientID, so it cannot tell patients apart."
            )
        pairs = zip(groups, ids, strict=True)
        groups = [group.replace(AWAITS_PATIENT_ID, own) if own else "" for group, own in pairs]
    return [group or NO_ID + path for group, path in zip(groups, columns["path"], strict=True)]
