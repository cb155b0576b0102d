"""A source made of image files, whether a folder or a manifest listed them."""

import hashlib
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from fl_sim.data.checks.pixels import ImageTraits, diagnose_pixels
from fl_sim.data.checks.volumes import diagnose_volumes, form_of
from fl_sim.data.decoding.decoded import (
    MissingDecoderError,
    NoPixelsError,
    UnreadableImageError,
)
from fl_sim.data.decoding.grey_levels import IntensityScaling
from fl_sim.data.decoding.slices import Slicing
from fl_sim.data.sources.bags import kind_of
from fl_sim.data.sources.columns import AWAITS_PATIENT_ID, NO_ID, is_unknown
from fl_sim.data.sources.examples import Example, read_example
from fl_sim.data.sources.label_reader import LabelReader
from fl_sim.data.sources.listing import Entries, ImageFile, Listing, Source
from fl_sim.settings.fields import Settings
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError
from fl_sim.utils.names import natural_order, unify

_DECODER_VERSION = 2
"""Raise this when a change makes files decode to other pixels, so that caches are rebuilt."""
_CHUNK_IMAGES = 32
_THREADS = min(8, os.cpu_count() or 1)
_MAX_BAGS_AT_ONCE = 2
_MAX_SKIPPED_SHARE = 0.02  # above this, skipping is a warning and not a note

Outcome = ImageTraits | UnreadableImageError
"""The result of decoding one file."""


@dataclass(frozen=True)
class Decoding:
    """The options with which image files are decoded into a cache."""

    image_size: int
    scaling: IntensityScaling
    shrink_to_fit: bool
    """Whether to store the images at their own size if all are smaller than `image_size`."""
    interpolation: str
    slicing: Slicing = field(default_factory=Slicing)

    @classmethod
    def of(cls, settings: Settings, image_size: int, shrink_to_fit: bool = False) -> Self:
        return cls(
            image_size,
            IntensityScaling.of(settings),
            shrink_to_fit,
            settings.interpolation or "bilinear",
            Slicing.of(settings),
        )

    @property
    def key(self) -> str:
        """The part of a cache's name that these options decide.

        It leaves out the defaults of later options, so that 0.1.0's caches keep their names.
        """
        key = (
            f"Decoding(side={self.image_size}, bit_depth={self.scaling.bit_depth}, "
            f"shrink_to_fit={self.shrink_to_fit})"
        )
        if self.interpolation != "bilinear":
            key += self.interpolation
        if self.scaling.window or self.scaling.standard_dicom:
            key += repr(self.scaling)
        return key

    def read(self, file: ImageFile, side: int) -> Example:
        return read_example(file, self.scaling, self.slicing, (side, side), self.interpolation)


def native_image_size(longest: int, limit: int) -> int:
    """Round the data's own size up to a multiple of 4, so that patches tile it, within a limit."""
    return min(limit, 4 * math.ceil(longest / 4))


def from_files(
    origin: Path, entries: Entries, decoding: Decoding, settings: Settings, reader: LabelReader
) -> Source:
    files = entries.files
    metadata = (_DECODER_VERSION, entries.labels, entries.splits, entries.columns, entries.left_out)
    stamp = hashlib.sha256(repr(metadata).encode())
    stamp.update("\n".join(entries.channel_names).encode())
    for file in files:
        stamp.update(repr((file.name, file.stamp)).encode())

    def chunks(listing: Listing) -> Iterator[np.ndarray]:
        """Yield the pixels, and then complete `listing` with what decoding has shown."""
        outcomes: list[Outcome] = []
        yield from decode_all(files, decoding, outcomes)
        diagnostics = _diagnose_skipped(origin, files, outcomes, settings.skip_unreadable)
        readable = {
            row: outcome for row, outcome in enumerate(outcomes) if isinstance(outcome, ImageTraits)
        }
        if len(readable) < len(files):
            classes = len(set(listing.classes))
            listing.replace_with(_listing(entries, list(readable), reader))
            lost = classes - len(listing.classes)
            if lost:
                text = f"{lost} of the {classes} classes have no image that can be read."
                diagnostics.append(Diagnostic.warning("lost-classes", text))
        traits = list(readable.values())
        listing.sizes = np.array([image.size for image in traits], np.int64)
        if "group" in listing.columns:
            listing.columns["group"] = _groups(listing.columns, traits)
        diagnostics += diagnose_pixels(listing, traits, entries.diagnostics, settings)
        listing.volumes = form_of(listing.columns["path"], traits, entries.channel_names)
        diagnostics += diagnose_volumes(listing, traits, entries.channel_names, settings)
        listing.diagnostics, listing.traits = diagnostics, traits

    def read() -> tuple[Listing, Iterator[np.ndarray]]:
        listing = _listing(entries, range(len(files)), reader)
        return listing, chunks(listing)

    return Source(stamp.hexdigest(), read, diagnostics=entries.diagnostics)


def _listing(entries: Entries, rows: Sequence[int], reader: LabelReader) -> Listing:
    """List the given rows of the entries, with their labels numbered."""

    def select(values: Sequence[Any]) -> list[Any]:
        return [values[row] for row in rows]

    labels = [(label,) if isinstance(label, str) else label for label in select(entries.labels)]
    names = unify([name for image_labels in labels for name in image_labels])
    classes = natural_order(set(names))
    code = {name: label for label, name in enumerate(classes)}
    codes = (code[name] for name in names)
    by_image = [[next(codes) for _ in image_labels] for image_labels in labels]
    listing = reader.listing(classes, by_image, np.array(select(entries.splits)))
    listing.columns = {"path": [file.name for file in select(entries.files)]}
    listing.columns |= {key: unify(select(values)) for key, values in entries.columns.items()}
    listing.rows, listing.examples = rows, kind_of(entries.files)
    listing.left_out = entries.left_out + len(entries.files) - len(rows)
    return listing


def _stored_size(files: list[ImageFile], decoding: Decoding) -> int:
    if not decoding.shrink_to_fit:
        return decoding.image_size
    longest = 1
    for file in files:
        with suppress(UnreadableImageError):  # named later, with all the others
            longest = max(longest, *decoding.read(file, side=1).traits.size)
        if longest >= decoding.image_size:
            break
    return native_image_size(longest, decoding.image_size)


def decode_all(
    files: list[ImageFile], decoding: Decoding, outcomes: list[Outcome]
) -> Iterator[np.ndarray]:
    """Yield chunks of the images that can be read, and append each file's outcome to a list.

    Unless each file is one image, each chunk is one file's images.
    """
    has_bags = kind_of(files) != "image"
    chunk_size = 1 if has_bags else _CHUNK_IMAGES

    def decode_chunk(start: int) -> tuple[np.ndarray, list[Outcome]]:
        images = [np.empty((0, image_size, image_size, 3), np.uint8)]
        results: list[Outcome] = []
        for file in files[start : start + chunk_size]:
            try:
                example = decoding.read(file, image_size)
            except UnreadableImageError as error:
                # A new error has no traceback, which would hold on to the file.
                results.append(type(error)(str(error)))
            else:
                images.append(example.pixels)
                results.append(example.traits)
        return np.concatenate(images), results

    threads = min(_THREADS, _MAX_BAGS_AT_ONCE) if has_bags else _THREADS
    with warnings.catch_warnings(), ThreadPoolExecutor(threads) as pool:
        warnings.simplefilter("ignore")  # odd metadata, and sizes that are refused here anyway
        image_size = _stored_size(files, decoding)
        starts = range(0, len(files), chunk_size)
        for first in range(0, len(starts), threads):  # a few chunks at a time, to bound memory
            for pixels, results in pool.map(decode_chunk, starts[first : first + threads]):
                outcomes += results
                yield pixels


def _diagnose_skipped(
    origin: Path, files: list[ImageFile], outcomes: list[Outcome], may_skip: bool
) -> list[Diagnostic]:
    """Report the files that gave no image, or raise an InputError if they cannot be skipped."""
    errors = [
        (file, outcome)
        for file, outcome in zip(files, outcomes, strict=True)
        if isinstance(outcome, UnreadableImageError)
    ]
    is_empty = len(errors) == len(files)
    # A DICOM file with no pixels, such as a report, is not damaged, unless there is nothing else.
    damaged = [
        (file, error) for file, error in errors if is_empty or not isinstance(error, NoPixelsError)
    ]
    lines = "\n".join(sorted(f"{file.name}: {error}" for file, error in damaged))
    share = f"{len(damaged):,} of the {len(files):,} images"
    lacks_decoder = any(isinstance(error, MissingDecoderError) for _, error in errors)
    skippable = not is_empty and not lacks_decoder
    if damaged and not (skippable and may_skip):
        remedy = ". Repair or remove them, or set `skip-unreadable`" if skippable else ""
        raise InputError(f"{share} in {origin} cannot be read{remedy}:\n{lines}")
    diagnostics = []
    if len(errors) > len(damaged):
        text = f"skipped {len(errors) - len(damaged):,} DICOM files that hold no image."
        diagnostics.append(Diagnostic.note("no-pixels", text))
    if damaged:
        text = f"skipped {share}, which cannot be read:\n{lines}"
        diagnostics.append(Diagnostic.note("unreadable", text))
    if len(damaged) > _MAX_SKIPPED_SHARE * len(files):
        text = f"{share} cannot be read and are left out, so the rest may not be typical."
        diagnostics.append(Diagnostic.warning("many-unreadable", text))
    return diagnostics


def _groups(columns: dict[str, list[str]], traits: list[ImageTraits]) -> list[str]:
    """Fill in DICOM's PatientID where it is wanted, and give an image with no id its own group."""
    groups = columns["group"]
    if any(AWAITS_PATIENT_ID in group for group in groups):
        ids = ["" if is_unknown(image.patient) else image.patient for image in traits]
        if not any(ids):
            raise InputError(
                "`columns` takes the group from DICOM's PatientID, and no image has one."
            )
        if len(set(ids)) == 1:
            raise InputError(
                "every image has the same PatientID, so it cannot tell patients apart."
            )
        groups = [
            group.replace(AWAITS_PATIENT_ID, patient) if patient else ""
            for group, patient in zip(groups, ids, strict=True)
        ]
    return [group or NO_ID + path for group, path in zip(groups, columns["path"], strict=True)]
