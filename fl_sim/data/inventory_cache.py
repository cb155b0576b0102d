"""Decoding a site's listed images for a run, so that no one patient's file can make that fail."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from fl_sim.data.cache import ImageCache, cached
from fl_sim.data.checks.pixels import ImageTraits
from fl_sim.data.decoding.decoded import UnreadableImageError
from fl_sim.data.decoding.slices import slices_along, stacked
from fl_sim.data.inventory import Entry, Inventory, Part
from fl_sim.data.partitions.samples import UNDECIDED
from fl_sim.data.selections import Selection, label_codes
from fl_sim.data.sources.file_search import files_at
from fl_sim.data.sources.image_files import Decoding, Outcome, decode_all
from fl_sim.data.sources.label_reader import LabelReader
from fl_sim.data.sources.listing import ImageFile, Listing, Source
from fl_sim.data.sources.registry import open_images
from fl_sim.settings.fields import Settings
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError, listing
from fl_sim.utils.seeds import digest

_CHUNK_IMAGES = 256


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
