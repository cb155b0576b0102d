"""List a site's images when it starts, each with its label and its split.

Runs under a privacy limit read only this list. Reading a table or a folder again could fail, or
change its meaning, because of one patient's row.
"""

import hashlib
import zipfile
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from fl_sim.data.cache import ImageCache, cached
from fl_sim.data.checks.pixels import ImageTraits
from fl_sim.data.decoding.decoded import UnreadableImageError
from fl_sim.data.decoding.slices import slices_along, stacked
from fl_sim.data.partitions.holdout import hash_split
from fl_sim.data.partitions.samples import SPLIT_NAMES, UNDECIDED
from fl_sim.data.selections import Selection, label_codes
from fl_sim.data.sources.file_search import files_at
from fl_sim.data.sources.image_files import Decoding, Outcome, decode_all
from fl_sim.data.sources.label_reader import LabelReader
from fl_sim.data.sources.listing import FileKind, ImageFile, Listing, Source, joined_files
from fl_sim.data.sources.registry import listed_files, open_images
from fl_sim.protocol.job import ExampleKind
from fl_sim.protocol.privacy import Unit
from fl_sim.protocol.record import Record
from fl_sim.settings.fields import Settings
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.names import canonical_id
from fl_sim.utils.seeds import digest

_CHUNK_IMAGES = 256


class Part(Record):
    """One of the files that an example is made of, or several that are read as one."""

    name: str
    location: tuple[str, str]
    kind: FileKind = "file"
    parts: tuple["Part", ...] = ()

    @classmethod
    def of(cls, file: ImageFile) -> "Part":
        parts = tuple(map(cls.of, file.parts))
        return cls(name=file.name, location=file.location, kind=file.kind, parts=parts)

    def leaves(self) -> list["Part"]:
        return [leaf for part in self.parts for leaf in part.leaves()] or [self]

    def opened(self, leaves: Iterator[ImageFile]) -> ImageFile:
        """Put the files of `leaves` together again."""
        if self.kind == "file":
            return next(leaves)
        return joined_files(self.kind, self.name, [part.opened(leaves) for part in self.parts])


class Entry(Record):
    """An entry is one example of an inventory."""

    name: str
    location: tuple[str, str] | int
    """Its `ImageFile.location`, or else its position in an array."""
    labels: tuple[int, ...]
    group: str
    split: int
    joined: Part | None = None
    """Its files, if it has several."""
    row: int = 0
    """Its position in the cache that holds the masks."""


class Inventory(Record):
    """An inventory holds a site's images as they were listed when it started."""

    classes: tuple[str, ...]
    unit: Unit
    entries: tuple[Entry, ...]
    arrays: str = ""
    """A stamp of the version of the data, if it holds arrays and not files."""
    examples: ExampleKind = "image"
    masks: str = ""
    """The folder of the cache whose masks were read when the site started, if there are any."""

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
            joined=_joined(files.get(images.describe(row))),
            row=row,
        )
        for row, split in zip(rows, splits.tolist(), strict=True)
    )
    return Inventory(
        classes=classes,
        unit="patient" if groups else "image",
        arrays="" if files else images.folder.name,
        entries=entries,
        examples=images.example_kind,
        masks=str(images.folder) if images.masks else "",
    )


def _joined(file: ImageFile | None) -> Part | None:
    return Part.of(file) if file and file.parts else None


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
    if file.parts:
        return digest(sorted(map(_file_hash, file.parts)))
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
    files = _files(inventory)
    masks = _StartingMasks(inventory) if inventory.masks else None

    def chunks(result: Listing) -> Iterator[np.ndarray]:
        """Yield the pixels, and then take the unreadable images out of `result`."""
        outcomes: list[Outcome] = []
        if inventory.arrays:
            pixels = _array_chunks(inventory, decoding, settings, reader)
        else:
            pixels = decode_all(files, decoding, outcomes)
        for chunk in pixels:
            if masks and not masks.fits(inventory.entries[len(outcomes) - 1], outcomes[-1]):
                outcomes[-1] = UnreadableImageError("its size has changed since the site started")
            else:
                yield chunk
        yield np.zeros((1, *chunk.shape[1:]), np.uint8)
        errors = {
            row: outcome
            for row, outcome in enumerate(outcomes)
            if isinstance(outcome, UnreadableImageError)
        }
        readable = [entry for row, entry in enumerate(inventory.entries) if row not in errors]
        result.replace_with(_make_listing(inventory, readable, reader))
        traits = [outcome for outcome in outcomes if isinstance(outcome, ImageTraits)]
        if outcomes:
            result.sizes = np.array([*(one.size for one in traits), (image_size,) * 2], np.int64)
        if masks:
            blank = [np.zeros((image_size, image_size), np.uint8)]
            result.masks = chain(map(masks.of, readable, traits), [blank])
            result.traits = [*traits, *traits[:1]]
        result.diagnostics = _diagnose_unreadable(
            [f"{files[row].name} ({error})" for row, error in errors.items()]
        )

    def read() -> tuple[Listing, Iterator[np.ndarray]]:
        result = _make_listing(inventory, inventory.entries, reader)
        return result, chunks(result)

    stamp = digest(inventory.model_dump_json(), [file.stamp for file in files])
    identity = ("inventory", settings.data, decoding.key, repr(decoding.slicing))
    return cached(Source(stamp, read), identity, settings.cache_folder)


def _files(inventory: Inventory) -> list[ImageFile]:
    parts = [
        entry.joined or Part(name=entry.name, location=entry.location)
        for entry in inventory.entries
        if isinstance(entry.location, tuple)
    ]
    leaves = [leaf for part in parts for leaf in part.leaves()]
    files = iter(files_at([leaf.location for leaf in leaves], [leaf.name for leaf in leaves]))
    return [part.opened(files) for part in parts]


class _StartingMasks:
    """The masks as they were read when the site started, since their values are read together."""

    def __init__(self, inventory: Inventory) -> None:
        self._cache = ImageCache(Path(inventory.masks))
        if not self._cache.is_whole():
            raise InputError(f"the masks in {inventory.masks} are gone. Start the site again.")
        self._codes = label_codes(inventory.classes, tuple(self._cache.classes)).clip(0)

    def _stored(self, entry: Entry) -> list[np.ndarray]:
        masks = self._cache.masks
        assert masks is not None
        images = self._cache.images_of(entry.row)
        return [self._codes.astype(np.uint8)[masks[image]] for image in images]

    def _volume(self, entry: Entry) -> np.ndarray | None:
        slicing = self._cache.slicing_of(entry.row)
        return stacked(np.array(self._stored(entry)), slicing[0]) if slicing else None

    def fits(self, entry: Entry, outcome: Outcome) -> bool:
        """Say whether a volume still has a slice for each of its mask's."""
        if isinstance(outcome, UnreadableImageError) or not outcome.grid:
            return True
        volume = self._volume(entry)
        return volume is not None and volume.shape == outcome.grid.canonical().shape

    def of(self, entry: Entry, traits: ImageTraits) -> list[np.ndarray]:
        volume = self._volume(entry)
        return self._stored(entry) if volume is None else list(slices_along(volume, traits.axis))


def _array_chunks(
    inventory: Inventory, decoding: Decoding, settings: Settings, reader: LabelReader
) -> Iterator[np.ndarray]:
    images = open_images(settings.data, decoding, settings, reader)
    if images.folder.name != inventory.arrays:
        raise InputError(f"{settings.data} has changed since the site started. Start it again.")
    rows = np.array([entry.location for entry in inventory.entries])
    step = _CHUNK_IMAGES if inventory.examples == "image" else 1
    for start in range(0, len(rows), step):
        yield images.read(Selection(images, rows[start : start + step]).images()[0])


def _make_listing(inventory: Inventory, entries: Sequence[Entry], reader: LabelReader) -> Listing:
    """List the entries, and after them the blank image."""
    blank = Entry(name="", location=0, labels=(0,), group="", split=UNDECIDED)
    entries = [*entries, blank]
    splits = np.array([entry.split for entry in entries])
    result = reader.listing(list(inventory.classes), [entry.labels for entry in entries], splits)
    result.examples = inventory.examples
    result.columns["path"] = [entry.name for entry in entries]
    if inventory.unit == "patient":
        result.columns["group"] = [entry.group for entry in entries]
    return result


def _diagnose_unreadable(files: list[str]) -> list[Diagnostic]:
    if not files:
        return []
    text = f"{len(files):,} images cannot be read, and contribute nothing: {listing(files)}."
    return [Diagnostic.warning("unreadable", text)]
