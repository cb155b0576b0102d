"""What a source of images hands to the cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self

import numpy as np

from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.names import natural_order


@dataclass
class Listing:
    """A source's images and what is known of each, without their pixels."""

    classes: list[str]
    labels: np.ndarray
    splits: np.ndarray
    columns: dict[str, list[str]] = field(default_factory=dict)
    """Any of path, domain, client and group."""
    diagnostics: list[Diagnostic] = field(default_factory=list)
    """What decoding the images has shown."""
    label_matrix: np.ndarray | None = None
    """If multi-label: which classes each image has. Then `labels` numbers their combinations."""
    left_out: int = 0
    """Images that were listed, and are not here."""

    @classmethod
    def from_label_matrix(
        cls, classes: list[str], label_matrix: np.ndarray, splits: np.ndarray
    ) -> Self:
        # In the names' order, so that a site that lacks a class ranks its images as the others do.
        position = {name: at for at, name in enumerate(classes)}
        packed = np.packbits(
            label_matrix[:, [position[name] for name in natural_order(classes)]], 1
        )
        combinations = np.unique(packed, axis=0, return_inverse=True)[1].ravel()
        return cls(classes, combinations, splits, label_matrix=label_matrix.astype(np.uint8))


@dataclass(frozen=True)
class Source:
    stamp: str
    """It changes whenever an image does, or what is said of one."""
    read: Callable[[], tuple[Listing, Iterator[np.ndarray]]]
    """The listing, and its pixels as uint8 chunks shaped (images, height, width, channels).

    The listing is complete once the chunks are read.
    """
    official_splits: bool = False
    """Whether its splits are a benchmark's, which are pooled unless `keep-splits` is set."""
    diagnostics: Sequence[Diagnostic] = ()
    """What listing its files has shown. A stray file changes these, and not the stamp."""


@dataclass(frozen=True)
class ImageFile:
    name: str
    stamp: str
    size: int
    open: Callable[[], IO[bytes]]
    location: tuple[str, str]
    """Its path and "", or else the path of a zip file and its name in there."""


Labels = list[str] | list[tuple[str, ...]]
"""Each image's class, or else each one's findings."""


@dataclass
class Entries:
    """Image files, and what a folder or a manifest says of each."""

    files: list[ImageFile]
    labels: Labels
    splits: list[int]
    columns: dict[str, list[str]]
    diagnostics: list[Diagnostic]
    left_out: int = 0


def file_stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def on_disk(path: Path, name: str) -> ImageFile:
    """A file that cannot be examined is listed all the same, so that one pass names them all."""
    try:
        stamp = file_stamp(path)
    except (OSError, ValueError):
        stamp = "0:missing"
    size = int(stamp.partition(":")[0])
    return ImageFile(name, stamp, size, lambda: path.open("rb"), (str(path), ""))
