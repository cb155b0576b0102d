"""Decode images once, into a uint8 file that every worker memory-maps."""

import logging
import math
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from fl_sim.data.cache_writer import (
    BAGS_FILE,
    COLUMNS_FILE,
    INDEX_FILE,
    LABEL_MATRIX_KEY,
    PIXELS_FILE,
    image_digest,
    write_cache,
)
from fl_sim.data.mask_store import MASKS_FILE, MaskStore
from fl_sim.data.near_duplicates import find_copies, first_of_each, join_units
from fl_sim.data.partitions.samples import UNDECIDED, Samples
from fl_sim.data.sources.listing import Source, file_stamp
from fl_sim.io.files import read_json, restrict_to_owner, write_json, writing
from fl_sim.io.locks import exclusive, is_held
from fl_sim.io.tensors import load_tensors, read_rows, save_tensors
from fl_sim.protocol.job import ExampleKind
from fl_sim.protocol.volumes import VolumeForm
from fl_sim.settings.fields import Settings
from fl_sim.utils.diagnostics import Diagnostic
from fl_sim.utils.errors import InputError, MachineError
from fl_sim.utils.seeds import digest

log = logging.getLogger("fl_sim")

_FORMAT = 1
_DIAGNOSTICS_FILE = "listed.json"
_COPIES_FILE = "copies.safetensors"
_USERS_FOLDER = "users"


@dataclass(frozen=True)
class ImageCache:
    """A cache is a folder with one source's decoded images, and what is known about each."""

    folder: Path

    @cached_property
    def _index(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        if not self.folder.is_dir():
            raise MachineError(
                f"the decoded images in {self.folder} are gone. "
                "Run the same command to decode them again."
            )
        return load_tensors(self.folder / INDEX_FILE)

    @property
    def _arrays(self) -> dict[str, np.ndarray]:
        return self._index[0]

    @property
    def _metadata(self) -> dict[str, Any]:
        return self._index[1]

    @cached_property
    def pixels(self) -> np.ndarray:
        """Map an image of each example, shaped (examples, height, width, channels).

        A bag's is its middle one, by which the checks and the reports know it.
        """
        return np.asarray(np.memmap(self.folder / PIXELS_FILE, np.uint8, "r", shape=self.shape))

    @property
    def example_kind(self) -> ExampleKind:
        kind: ExampleKind = self._metadata.get("examples", "image")
        return kind

    @property
    def volume_form(self) -> VolumeForm | None:
        stored = self._metadata.get("volumes")
        return VolumeForm(**stored) if stored else None

    @property
    def images_file(self) -> Path:
        return self.folder / (PIXELS_FILE if self.example_kind == "image" else BAGS_FILE)

    @cached_property
    def starts(self) -> np.ndarray:
        """The number of each example's first image among all the images, and then their count."""
        return self._arrays.get("bag_starts", np.arange(self.shape[0] + 1))

    def images_of(self, example: int) -> np.ndarray:
        return np.arange(self.starts[example], self.starts[example + 1])

    def read(self, images: np.ndarray) -> np.ndarray:
        """Read some images. Unlike `pixels`, this leaves no pages in the process's memory."""
        return read_rows(self.images_file, images, self.shape[1:], np.uint8)

    def read_pixels(self, examples: np.ndarray) -> np.ndarray:
        """Read some rows of `pixels` in the same way."""
        return read_rows(self.folder / PIXELS_FILE, examples, self.shape[1:], np.uint8)

    def slicing_of(self, example: int) -> tuple[int, tuple[float, ...]] | None:
        """Return the axis of a volume's slices, and the spacing of that stack in millimetres."""
        if "spacings" not in self._arrays:
            return None
        return int(self._arrays["slice_axes"][example]), tuple(self._arrays["spacings"][example])

    @cached_property
    def masks(self) -> MaskStore | None:
        return MaskStore(self.folder, self._arrays) if "mask_ends" in self._arrays else None

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        """Read each image's path, domain, client and group, as far as the source has them."""
        columns: dict[str, list[str]] = read_json(self.folder / COLUMNS_FILE)
        return columns

    @cached_property
    def group_numbers(self) -> np.ndarray:
        return np.unique(self.columns["group"], return_inverse=True)[1]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._metadata["shape"])

    @property
    def size(self) -> tuple[int, int]:
        """Return the height and width at which every image is stored."""
        return self.shape[1], self.shape[2]

    @property
    def classes(self) -> list[str]:
        return list(self._metadata["classes"])

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """Join what the latest listing of the files found, and what decoding them did."""
        stored = [*_read_diagnostics(self.folder), *self._metadata.get("diagnostics", ())]
        diagnostics = [Diagnostic(**fields) for fields in stored]
        if self.example_kind != "image":
            kind, part = ("bag", "images") if self.example_kind == "bag" else ("volume", "slices")
            text = f"read {self.shape[0]:,} {kind}s, with {self.starts[-1]:,} {part}."
            diagnostics.append(Diagnostic.note("bags", text))
        return diagnostics

    @cached_property
    def copies(self) -> np.ndarray:
        """Give each example the index of its first exact or near copy. It is computed once."""
        if self.example_kind != "image":  # two bags may well have one image alike
            return first_of_each(self.digests)
        with suppress(MachineError):
            return load_tensors(self.folder / _COPIES_FILE)[0]["copies"].copy()
        copies = find_copies(self.read_pixels, self.digests)
        with suppress(MachineError):  # another process may be writing the same file
            save_tensors(self.folder / _COPIES_FILE, {"copies": copies})
        return copies

    @cached_property
    def independent_units(self) -> np.ndarray:
        """Give each image a number that its patient's images and all their copies share."""
        if "group" not in self.columns:
            return self.copies
        return join_units(self.group_numbers, self.copies)

    @property
    def labels(self) -> np.ndarray:
        return self._arrays["labels"]

    @property
    def label_matrix(self) -> np.ndarray | None:
        """Return the 0/1 labels, shaped (images, classes), or None unless they are multi-label."""
        return self._arrays.get(LABEL_MATRIX_KEY)

    def label_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """List every pair of an image's index and a class that it has, in the images' order."""
        if self.label_matrix is None:
            return np.arange(len(self.labels)), self.labels
        rows, labels = self.label_matrix.nonzero()
        return rows, labels

    @property
    def left_out(self) -> int:
        """Count the images that the source listed and the cache does not hold."""
        return int(self._metadata.get("left_out", 0))

    @property
    def digests(self) -> np.ndarray:
        """Return a 64-bit hash of each image's pixels."""
        return self._arrays["digests"]

    @cached_property
    def rgb_digests(self) -> np.ndarray:
        """Hash each image as three channels, so that a grey array matches the same image's file."""
        if self.shape[3] == 3 or self.example_kind != "image":
            return self.digests
        digests = (image_digest(image.repeat(3, axis=2).data) for image in self.pixels)
        return np.frombuffer(b"".join(digests), "<i8")

    @property
    def original_sizes(self) -> np.ndarray | None:
        """Return each image's own width and height. Release 0.2.0 did not keep those of files."""
        if "sizes" in self._arrays:
            return self._arrays["sizes"]
        is_resized = self._metadata.get("resized", "path" in self.columns)
        return None if is_resized else np.tile(self.size[::-1], (self.shape[0], 1))

    def samples(self, keep_official_splits: bool) -> Samples:
        """Return what the partitioning needs to know about each image."""
        splits = self._arrays["splits"]
        if self._metadata["official_splits"] and not keep_official_splits:
            splits = np.full_like(splits, UNDECIDED)
        return Samples(
            self.labels,
            self.digests,
            splits,
            domains=self._column_array("domain"),
            clients=self._column_array("client"),
            groups=self._column_array("group"),
        )

    def samples_for(self, settings: Settings) -> Samples:
        """Return what a run's split needs. Only its folds need the search for copies."""
        samples = self.samples(settings.keep_splits)
        return replace(samples, linked=self.independent_units) if settings.fold else samples

    def _column_array(self, name: str) -> np.ndarray | None:
        return np.array(self.columns[name]) if name in self.columns else None

    def describe(self, index: int) -> str:
        """Name an image by its path, or else by its index."""
        return self.columns["path"][index] if "path" in self.columns else f"image {index}"

    def is_whole(self) -> bool:
        """Say whether the cache exists, and every image still matches its digest."""
        return _open_if_intact(self.folder) is not None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep this version of the images, even if another command finds that they have changed."""
        claim = self.folder / _USERS_FOLDER / uuid.uuid4().hex
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, claim, ignore_errors=True)
            with suppress(InputError):  # a cache that cannot be written cannot be deleted either
                if self.folder.is_dir():
                    stack.enter_context(exclusive(claim))
            yield


def _open_if_intact(folder: Path) -> ImageCache | None:
    """Return the cache if every image is as it was decoded. A power cut can leave only zeros."""
    try:
        files = [folder / name for name in (PIXELS_FILE, INDEX_FILE, COLUMNS_FILE)]
        stamps = map(file_stamp, [*files, *folder.glob(MASKS_FILE), *folder.glob(BAGS_FILE)])
        return _verify(folder, *stamps)
    except (MachineError, InputError, OSError, ValueError):
        return None


@lru_cache(maxsize=16)  # so that a sweep's cells share one check, and one set of open files
def _verify(folder: Path, *stamps: str) -> ImageCache | None:
    """Compare the pixels with their digests. `stamps` serve only as the key of the `lru_cache`."""
    cache = ImageCache(folder)
    image_bytes = math.prod(cache.shape[1:])
    sizes = np.diff(cache.starts) * image_bytes
    with cache.images_file.open("rb") as file:  # read, not mapped, so that memory stays flat
        digests = b"".join(image_digest(file.read(size)) for size in sizes)
    is_valid = digests == cache.digests.tobytes() and isinstance(cache.columns, dict)
    return cache if is_valid and (not cache.masks or cache.masks.is_intact()) else None


def cached(source: Source, identity: object, root: Path) -> ImageCache:
    """Return the cache of `source`, and build it first if the source is new or has changed.

    Caches with one `identity` are versions of the same data. A build deletes the unused ones.
    """
    versions = root / "images" / digest(_FORMAT, identity)
    folder = versions / digest(source.stamp)
    lock = FileLock(versions.with_suffix(".lock"))
    cache = _open_if_intact(folder)
    if cache is None:
        with writing(versions):
            versions.mkdir(parents=True, exist_ok=True)
            with lock:
                if not _open_if_intact(folder):
                    _rebuild(source, folder)
    restrict_to_owner(folder)  # release 0.1.0 left it open
    diagnostics = [
        asdict(diagnostic) | {"clients": list(diagnostic.clients)}
        for diagnostic in source.diagnostics
    ]
    if diagnostics != _read_diagnostics(folder):
        with writing(versions), lock:
            write_json(folder / _DIAGNOSTICS_FILE, diagnostics)
    return cache or ImageCache(folder)


def _read_diagnostics(folder: Path) -> list[dict[str, Any]]:
    """Read the diagnostics from the latest listing of the source's files."""
    path = folder / _DIAGNOSTICS_FILE
    return read_json(path) if path.exists() else []


def _rebuild(source: Source, folder: Path) -> None:
    if (folder / INDEX_FILE).exists():
        log.warning("the decoded images in %s are damaged; decoding again.", folder)
    for version in folder.parent.iterdir():
        if version == folder or not any(map(is_held, version.glob(f"{_USERS_FOLDER}/*"))):
            shutil.rmtree(version, ignore_errors=True)  # NFS keeps what is still mapped
    try:
        write_cache(source, folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
