"""What a source of images hands to the cache."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np


@dataclass
class Listing:
    """A source's images and what is known of each, without their pixels."""

    classes: list[str]
    labels: np.ndarray
    splits: np.ndarray
    columns: dict[str, list[str]] = field(default_factory=dict)
    """Any of path, domain, client and group."""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Source:
    stamp: str
    """Changes whenever a file of the source does."""
    read: Callable[[], tuple[Listing, Iterator[np.ndarray]]]
    """The listing, and its pixels as uint8 chunks shaped (images, height, width, channels)."""
    official_splits: bool = False
    """Whether its splits are a benchmark's, which are pooled unless `keep-splits` is set."""


@dataclass(frozen=True)
class ImageFile:
    name: str
    stamp: str
    size: int
    open: Callable[[], IO[bytes]]


def file_stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def on_disk(path: Path, name: str) -> ImageFile:
    """A file that cannot be examined is listed all the same, so that one pass names them all."""
    try:
        stamp = file_stamp(path)
    except (OSError, ValueError):
        stamp = "0:missing"
    return ImageFile(name, stamp, int(stamp.partition(":")[0]), lambda: path.open("rb"))
