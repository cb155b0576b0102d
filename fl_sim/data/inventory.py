"""List a site's images when it starts, each with its label and its split.

Runs under a privacy limit read only this list. Reading a table or a folder again could fail, or
change its meaning, because of one patient's row.
"""

import hashlib
import zipfile
from collections.abc import Iterator

from fl_sim.data.cache import ImageCache
from fl_sim.data.partitions.holdout import hash_split
from fl_sim.data.partitions.samples import SPLIT_NAMES
from fl_sim.data.selections import label_codes
from fl_sim.data.sources.label_reader import LabelReader
from fl_sim.data.sources.listing import FileKind, ImageFile, joined_files
from fl_sim.data.sources.registry import listed_files
from fl_sim.protocol.job import ExampleKind
from fl_sim.protocol.privacy import Unit
from fl_sim.protocol.record import Record
from fl_sim.settings.fields import Settings
from fl_sim.utils.errors import InputError
from fl_sim.utils.names import canonical_id
from fl_sim.utils.seeds import digest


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
