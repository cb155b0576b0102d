"""Images decoded once, into a uint8 file that every worker memory-maps."""

import hashlib
import logging
import math
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from fl_sim.data.near_duplicates import find_copies, join_units
from fl_sim.data.partitions.samples import UNDECIDED, Samples
from fl_sim.data.sources.listing import Source, file_stamp
from fl_sim.io.files import make_private, read_json, sync, write_json, writing
from fl_sim.io.locks import exclusive, is_held
from fl_sim.io.tensors import load_tensors, save_tensors
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError, MachineError
from fl_sim.utils.seeds import digest

log = logging.getLogger("fl_sim")

_FORMAT = 1
_PIXELS, _INDEX, _COLUMNS = "pixels.u8", "index.safetensors", "columns.json"
_LISTED, _COPIES, _USERS = "listed.json", "copies.safetensors", "users"


@dataclass(frozen=True)
class ImageCache:
    folder: Path

    @cached_property
    def _index(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        if not self.folder.is_dir():
            raise MachineError(
                f"the decoded images in {self.folder} are gone. "
                "Run the same command to decode them again."
            )
        return load_tensors(self.folder / _INDEX)

    @cached_property
    def pixels(self) -> np.ndarray:
        """Shaped (images, height, width, channels)."""
        return np.asarray(np.memmap(self.folder / _PIXELS, np.uint8, "r", shape=self.shape))

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        columns: dict[str, list[str]] = read_json(self.folder / _COLUMNS)
        return columns

    @cached_property
    def group_numbers(self) -> np.ndarray:
        return np.unique(self.columns["group"], return_inverse=True)[1]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._index[1]["shape"])

    @property
    def size(self) -> tuple[int, int]:
        """Each image's height and width."""
        return self.shape[1], self.shape[2]

    @property
    def classes(self) -> list[str]:
        return list(self._index[1]["classes"])

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """Join what the latest listing of the files found, and what decoding them did."""
        listed = read_json(self.folder / _LISTED) if (self.folder / _LISTED).exists() else []
        return [Diagnostic(**one) for one in (*listed, *self._index[1].get("diagnostics", ()))]

    @cached_property
    def copies(self) -> np.ndarray:
        """For each image, a number that its exact and near copies share. It is computed once."""
        with suppress(MachineError):
            return load_tensors(self.folder / _COPIES)[0]["copies"].copy()
        copies = find_copies(self.folder / _PIXELS, self.pixels, self.digests)
        with suppress(MachineError):  # another process may be writing the same file
            save_tensors(self.folder / _COPIES, {"copies": copies})
        return copies

    @cached_property
    def independent_units(self) -> np.ndarray:
        """For each image, a number that its patient's images and all their copies share."""
        return (
            join_units(self.group_numbers, self.copies) if "group" in self.columns else self.copies
        )

    @property
    def labels(self) -> np.ndarray:
        return self._index[0]["labels"]

    @property
    def label_matrix(self) -> np.ndarray | None:
        """If it is multi-label: ones and zeros, shaped (images, classes)."""
        return self._index[0].get("findings")

    def label_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """List every pair of an image's index and a class that it has, in the images' order."""
        if self.label_matrix is None:
            return np.arange(len(self.labels)), self.labels
        rows, labels = self.label_matrix.nonzero()
        return rows, labels

    @property
    def left_out(self) -> int:
        return int(self._index[1].get("left_out", 0))

    @property
    def digests(self) -> np.ndarray:
        return self._index[0]["digests"]

    def samples(self, keep_official_splits: bool) -> Samples:
        splits = self._index[0]["splits"]
        if self._index[1]["official_splits"] and not keep_official_splits:
            splits = np.full_like(splits, UNDECIDED)
        named = [
            np.array(self.columns[key]) if key in self.columns else None
            for key in ("domain", "client", "group")
        ]
        return Samples(self.labels, self.digests, splits, *named)

    def describe(self, index: int) -> str:
        return self.columns["path"][index] if "path" in self.columns else f"image {index}"

    def is_whole(self) -> bool:
        return _checked(self.folder) is not None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep this version of the images, even if another command finds that they have changed."""
        claim = self.folder / _USERS / uuid.uuid4().hex
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, claim, ignore_errors=True)
            with suppress(InputError):  # a cache that cannot be written cannot be deleted either
                if self.folder.is_dir():
                    stack.enter_context(exclusive(claim))
            yield


def _checked(folder: Path) -> ImageCache | None:
    """The cache, if every image is as it was decoded. A power cut can leave a file of zeros."""
    try:
        return _check(folder, *(file_stamp(folder / name) for name in (_PIXELS, _INDEX, _COLUMNS)))
    except (MachineError, InputError, OSError, ValueError):
        return None


@lru_cache(maxsize=16)  # so that a sweep's cells share one check, and one set of open files
def _check(folder: Path, *stamps: str) -> ImageCache | None:
    cache = ImageCache(folder)
    count, size = cache.shape[0], math.prod(cache.shape[1:])
    with (folder / _PIXELS).open("rb") as file:  # read, not mapped, so that memory stays flat
        digests = b"".join(_image_digest(file.read(size)) for _ in range(count))
    return cache if digests == cache.digests.tobytes() and isinstance(cache.columns, dict) else None


def _image_digest(pixels: bytes | memoryview) -> bytes:
    return hashlib.sha256(pixels).digest()[:8]


def cached(source: Source, identity: object, root: Path) -> ImageCache:
    """Return the cache of `source`, and build it if its files are new. Unused older ones go."""
    versions = root / "images" / digest(_FORMAT, identity)
    folder, lock = versions / digest(source.stamp), FileLock(versions.with_suffix(".lock"))
    cache = _checked(folder)
    if cache is None:
        with writing(versions):
            versions.mkdir(parents=True, exist_ok=True)
            with lock:
                if not _checked(folder):
                    _rebuild(source, folder)
    make_private(folder)  # release 0.1.0 left it open
    listed = [asdict(one) | {"clients": list(one.clients)} for one in source.diagnostics]
    if listed != (read_json(folder / _LISTED) if (folder / _LISTED).exists() else []):
        with writing(versions), lock:
            write_json(folder / _LISTED, listed)
    return cache or ImageCache(folder)


def _rebuild(source: Source, folder: Path) -> None:
    if (folder / _INDEX).exists():
        log.warning("the decoded images in %s are damaged; decoding again.", folder)
    for version in folder.parent.iterdir():
        if version == folder or not any(map(is_held, version.glob(f"{_USERS}/*"))):
            shutil.rmtree(version, ignore_errors=True)  # NFS keeps what is still mapped
    try:
        _build(source, folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _build(source: Source, folder: Path) -> None:
    listing, chunks = source.read()
    make_private(folder)
    (folder / _PIXELS).touch(0o600)
    digests = bytearray()
    # Appended, not mapped, so that memory stays flat however large the cache grows.
    with (folder / _PIXELS).open("wb") as file:
        for chunk in map(np.ascontiguousarray, chunks):
            if not digests:
                _require_room(folder, len(listing.labels) * math.prod(chunk.shape[1:]))
            file.write(chunk.ravel().data)
            for image in chunk:
                digests += _image_digest(image.data)
    sync(folder / _PIXELS)
    write_json(folder / _COLUMNS, listing.columns)
    index = {
        "labels": listing.labels.astype(np.int64),
        "splits": listing.splits.astype(np.int64),
        "digests": np.frombuffer(digests, "<i8"),
    }
    if listing.label_matrix is not None:
        index["findings"] = listing.label_matrix
    about = {
        "left_out": listing.left_out,
        "shape": [len(listing.labels), *chunk.shape[1:]],
        "classes": listing.classes,
        "diagnostics": list(map(asdict, listing.diagnostics)),
        "official_splits": source.official_splits,
    }
    save_tensors(folder / _INDEX, index, about)  # last: it marks the cache as whole


def _require_room(folder: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"the decoded images need {size / 2**30:,.2f} GiB, and {folder.parents[1]} has "
            f"{free / 2**30:,.2f} GiB free. Point `cache-dir` to a larger disk, or lower "
            "`image-size`."
        )
