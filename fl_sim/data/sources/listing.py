"""The records in which a source hands its images to the cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np

from fl_sim.protocol.job import ExampleKind
from fl_sim.protocol.volumes import VolumeForm
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.names import natural_order
from fl_sim.utils.seeds import digest

if TYPE_CHECKING:
    from fl_sim.data.checks.pixels import ImageTraits


FileKind = Literal["file", "channels", "series", "bag"]


@dataclass
class Listing:
    """A source's images and what is known of each, without their pixels."""

    classes: list[str]
    labels: np.ndarray
    splits: np.ndarray
    columns: dict[str, list[str]] = field(default_factory=dict)
    """A value for each image, under any of the keys path, domain, client and group."""
    diagnostics: list[Diagnostic] = field(default_factory=list)
    """The notes and warnings from decoding the images."""
    label_matrix: np.ndarray | None = None
    """The 0/1 labels of a multi-label task. `labels` then numbers their combinations."""
    left_out: int = 0
    """The number of images that were listed and then left out."""
    sizes: np.ndarray | None = None
    """Each file's own width and height, if the images were resized."""
    rows: Sequence[int] = ()
    """Each image's position among the `Entries` that it was listed from."""
    traits: Sequence["ImageTraits"] = ()
    masks: Iterable[Sequence[np.ndarray]] | None = None
    """The mask of each of each example's images, at its own size, as positions in `classes`."""
    examples: ExampleKind = "image"
    """Unless each example is an image, every chunk of pixels is one example's."""
    volumes: VolumeForm | None = None

    @classmethod
    def from_label_matrix(
        cls, classes: list[str], label_matrix: np.ndarray, splits: np.ndarray
    ) -> Self:
        # In the names' order, so that a site that lacks a class ranks its images as the others do.
        position = {name: index for index, name in enumerate(classes)}
        order = [position[name] for name in natural_order(classes)]
        packed = np.packbits(label_matrix[:, order], axis=1)
        combinations = np.unique(packed, axis=0, return_inverse=True)[1].ravel()
        return cls(classes, combinations, splits, label_matrix=label_matrix.astype(np.uint8))

    def replace_with(self, other: "Listing") -> None:
        """Take another listing's contents in place, since the cache already holds this object."""
        vars(self).update(vars(other))


@dataclass(frozen=True)
class Source:
    """A set of images that the cache can read, and can tell from its earlier versions."""

    stamp: str
    """A string that changes whenever an image, its label or any of its columns does."""
    read: Callable[[], tuple[Listing, Iterator[np.ndarray]]]
    """A function that returns the listing, and an iterator over its pixels.

    The pixels are uint8 chunks shaped (images, height, width, channels). The listing is complete
    once they have been read.
    """
    official_splits: bool = False
    """Whether its splits are a benchmark's, which are pooled unless `keep-splits` is set."""
    diagnostics: Sequence[Diagnostic] = ()
    """The notes and warnings from listing the files. A stray file changes these, not the stamp."""


@dataclass(frozen=True)
class ImageFile:
    """An image's file, on disk or in a zip file, or several files that are read as one."""

    name: str
    stamp: str
    size: int
    open: Callable[[], IO[bytes]]
    location: tuple[str, str]
    """The file's path and "", or else the path of a zip file and the member's name."""
    kind: FileKind = "file"
    parts: tuple["ImageFile", ...] = ()
    """The files that it is made of, unless its kind is file."""


def joined_files(kind: FileKind, name: str, parts: Sequence[ImageFile]) -> ImageFile:
    stamp = digest([(part.name, part.stamp) for part in parts])
    return replace(parts[0], name=name, stamp=stamp, kind=kind, parts=tuple(parts))


class MaskFile(NamedTuple):
    """One of an image's masks."""

    file: ImageFile
    structure: str = ""
    """The part of its path that may name the one structure that it outlines."""
    member: int = 0
    """The image that it is for, within a bag."""


Labels = list[str] | list[tuple[str, ...]]
"""Each image's class, or each image's labels in a multi-label task."""


@dataclass
class Entries:
    """Image files, and what a folder or a manifest says of each."""

    files: list[ImageFile]
    labels: Labels
    splits: list[int]
    columns: dict[str, list[str]]
    diagnostics: list[Diagnostic]
    left_out: int = 0
    attributes: dict[str, list[str]] = field(default_factory=dict)
    """Each file's value in the manifest's columns that `subgroups` names."""
    masks: list[tuple[MaskFile, ...]] | None = None
    structures: dict[int, str] = field(default_factory=dict)
    """The names that the data itself gives to the numbers in its masks."""
    channel_names: tuple[str, ...] = ()
    """The modalities that a dataset.json lists."""

    def only(self, rows: Sequence[int]) -> Self:
        """Keep some of the entries, and count the others as left out."""

        def kept(values: Sequence[Any]) -> list[Any]:
            return [values[row] for row in rows]

        return replace(
            self,
            files=kept(self.files),
            labels=kept(self.labels),
            splits=kept(self.splits),
            columns={name: kept(values) for name, values in self.columns.items()},
            left_out=self.left_out + len(self.files) - len(rows),
            attributes={name: kept(values) for name, values in self.attributes.items()},
            masks=kept(self.masks) if self.masks else None,
        )


def file_stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def on_disk(path: Path, name: str) -> ImageFile:
    """Describe a file. A missing one is no error here, so that one pass can name them all."""
    try:
        stamp = file_stamp(path)
    except (OSError, ValueError):
        stamp = "0:missing"
    size = int(stamp.partition(":")[0])
    return ImageFile(name, stamp, size, lambda: path.open("rb"), (str(path), ""))
