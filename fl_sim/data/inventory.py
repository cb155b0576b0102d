"""List a site's images when it starts, each with its label and its split.

Runs under a privacy limit read only this list. Reading a table or a folder again could fail, or
change its meaning, because of one patient's row.
"""

import hashlib
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fl_sim.data.cache import ImageCache, cached
from fl_sim.data.checks.pixels import ImageTraits
from fl_sim.data.decoding.decoded import UnreadableImageError
from fl_sim.data.partitions.holdout import hash_split
from fl_sim.data.partitions.samples import SPLIT_NAMES, UNDECIDED
from fl_sim.data.selections import label_codes
from fl_sim.data.sources.file_search import files_at
from fl_sim.data.sources.image_files import Decoding, Outcome, decode_all
from fl_sim.data.sources.label_reader import LabelReader
from fl_sim.data.sources.listing import ImageFile, Listing, Source
from fl_sim.data.sources.registry import listed_files, open_images
from fl_sim.protocol.privacy import Unit
from fl_sim.protocol.record import Record
from fl_sim.settings.fields import Settings
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.names import canonical_id
from fl_sim.utils.seeds import digest

_CHUNK_IMAGES = 256


class Entry(Record):
    """An entry is one image of an inventory."""

    name: str
    location: tuple[str, str] | int
    """Its `ImageFile.location`, or else its position in an array."""
    labels: tuple[int, ...]
    group: str
    split: int


class Inventory(Record):
    """An inventory holds a site's images as they were listed when it started."""

    classes: tuple[str, ...]
    unit: Unit
    entries: tuple[Entry, ...]
    arrays: str = ""
    """A stamp of the version of the data, if it holds arrays and not files."""

    def sizes(self) -> dict[str, int]:
        """Count each split's patients exactly, or its images if the data has no `group`."""
        units = {(entry.split, entry.group or entry.name) for entry in self.entries}
        splits = [split for split, _ in units]
        return {name: splits.count(code) for code, name in enumerate(SPLIT_NAMES)}


def take_inventory(
    images: ImageCache,
    settings: Settings,
    reader: LabelReader,
    classes: tuple[str, ...],
    seed: int,
    shares: tuple[float, float],
) -> Inventory:
    """List the images that have one of `classes`. `shares` are those of test and validation."""
    labels = _labels_by_image(images, classes)
    rows = [row for row in range(len(labels)) if labels[row] or reader.labels_may_be_empty]
    listed = listed_files(settings.data, settings, reader)
    files = {file.name: file for file in listed.files} if listed else {}
    groups = images.columns.get("group")

    def split_key(row: int) -> str | int:
        if groups:
            return canonical_id(groups[row])
        return _file_hash(files[images.describe(row)]) if files else int(images.digests[row])

    splits = hash_split([split_key(row) for row in rows], seed, *shares)
    entries = tuple(
        Entry(
            name=images.describe(row),
            location=files[images.describe(row)].location if files else row,
            labels=labels[row],
            group=groups[row] if groups else "",
            split=split,
        )
        for row, split in zip(rows, splits.tolist(), strict=True)
    )
    return Inventory(
        classes=classes,
        unit="patient" if groups else "image",
        arrays="" if files else images.folder.name,
        entries=entries,
    )


def _labels_by_image(images: ImageCache, classes: tuple[str, ...]) -> list[tuple[int, ...]]:
    """Give each image those of its labels that are among the classes."""
    codes = label_codes(classes, tuple(images.classes))
    rows, source_labels = images.label_pairs()
    labels: list[tuple[int, ...]] = [()] * len(images.labels)
    for row, code in zip(rows.tolist(), codes[source_labels].tolist(), strict=True):
        if code >= 0:
            labels[row] += (code,)
    return labels


def _file_hash(file: ImageFile) -> str:
    try:
        with file.open() as opened:
            return hashlib.sha256(opened.read()).hexdigest()
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {file.name}: {error}.") from error


def decoded(
    inventory: Inventory, settings: Settings, reader: LabelReader, image_size: int
) -> ImageCache:
    """Cache the images that can be read, and after them a blank one that is in no split."""
    if not (inventory.arrays or Path(settings.data).exists()):
        raise InputError(f"the data {settings.data} does not exist.")
    decoding = Decoding.of(settings, image_size)
    locations = [entry.location for entry in inventory.entries if isinstance(entry.location, tuple)]
    names = [entry.name for entry in inventory.entries if isinstance(entry.location, tuple)]
    files = files_at(locations, names)

    def chunks(result: Listing) -> Iterator[np.ndarray]:
        """Yield the pixels, and then take the unreadable images out of `result`."""
        outcomes: list[Outcome] = []
        if inventory.arrays:
            pixels = _array_chunks(inventory, decoding, settings, reader)
        else:
            pixels = decode_all(files, decoding, outcomes)
        for chunk in pixels:
            yield chunk
        yield np.zeros((1, *chunk.shape[1:]), np.uint8)
        errors = {
            row: outcome
            for row, outcome in enumerate(outcomes)
            if isinstance(outcome, UnreadableImageError)
        }
        readable = [entry for row, entry in enumerate(inventory.entries) if row not in errors]
        result.replace_with(_make_listing(inventory, readable, reader))
        if outcomes:
            sizes = [outcome.size for outcome in outcomes if isinstance(outcome, ImageTraits)]
            result.sizes = np.array([*sizes, (image_size, image_size)], np.int64)
        result.diagnostics = _diagnose_unreadable(
            [f"{files[row].name} ({error})" for row, error in errors.items()]
        )

    def read() -> tuple[Listing, Iterator[np.ndarray]]:
        result = _make_listing(inventory, inventory.entries, reader)
        return result, chunks(result)

    stamp = digest(inventory.model_dump_json(), [file.stamp for file in files])
    identity = ("inventory", settings.data, decoding.key)
    return cached(Source(stamp, read), identity, settings.cache_folder)


def _array_chunks(
    inventory: Inventory, decoding: Decoding, settings: Settings, reader: LabelReader
) -> Iterator[np.ndarray]:
    images = open_images(settings.data, decoding, settings, reader)
    if images.folder.name != inventory.arrays:
        raise InputError(f"{settings.data} has changed since the site started. Start it again.")
    rows = np.array([entry.location for entry in inventory.entries])
    for start in range(0, len(rows), _CHUNK_IMAGES):
        yield images.pixels[rows[start : start + _CHUNK_IMAGES]]


def _make_listing(inventory: Inventory, entries: Sequence[Entry], reader: LabelReader) -> Listing:
    """List the entries, and after them the blank image."""
    blank = Entry(name="", location=0, labels=(0,), group="", split=UNDECIDED)
    entries = [*entries, blank]
    splits = np.array([entry.split for entry in entries])
    result = reader.listing(list(inventory.classes), [entry.labels for entry in entries], splits)
    result.columns["path"] = [entry.name for entry in entries]
    if inventory.unit == "patient":
        result.columns["group"] = [entry.group for entry in entries]
    return result


def _diagnose_unreadable(files: list[str]) -> list[Diagnostic]:
    if not files:
        return []
    text = f"{len(files):,} images cannot be read, and contribute nothing: {listing(files)}."
    return [Diagnostic.warning("unreadable", text)]
