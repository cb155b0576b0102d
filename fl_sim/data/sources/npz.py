"""Images in an `.npz` file, in MedMNIST's layout or as `images` and `labels`, read in chunks."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from fl_sim.data.decoding.slices import Slicing
from fl_sim.data.partitions.samples import SPLIT_NAMES, UNDECIDED
from fl_sim.data.sources.label_reader import LabelReader
from fl_sim.data.sources.listing import Listing, Source, file_stamp
from fl_sim.utils import limits
from fl_sim.utils.errors import InputError, listing

_CHUNK_BYTES = 2**24


@dataclass(frozen=True)
class _Header:
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    offset: int


def npz_source(
    path: Path, reader: LabelReader, slicing: Slicing, classes: list[str] | None = None
) -> Source:
    read = partial(_read, path, reader, slicing, classes)
    return Source(file_stamp(path), read, official_splits=True)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a readable .npz file: {error}.") from error


def _check_npz(path: Path) -> dict[str, _Header]:
    """Refuse, from the headers alone, what cannot be labelled images or volumes."""
    with _opened(path) as archive:
        entries = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
        headers = {entry.filename[:-4]: _header(archive, entry) for entry in entries}
    declared = sum(math.prod(header.shape) * header.dtype.itemsize for header in headers.values())
    size = max(declared, sum(entry.file_size for entry in entries))
    if size > limits.NPZ_BYTES:
        raise InputError(
            f"{path} decompresses to {size / 2**30:,.1f} GiB, "
            f"over the limit of {limits.NPZ_BYTES >> 30} GiB."
        )
    for name, header in headers.items():
        if header.dtype.hasobject:
            raise InputError(
                f"{path}: '{name}' is a pickled array, which could run code and is never loaded. "
                "Save it with a numeric or a string dtype."
            )
    _check_arrays(path, headers)
    return headers


def _check_arrays(path: Path, headers: dict[str, _Header]) -> None:
    """Check that every array of images has its labels, and that the splits agree in shape."""
    prefixes = _prefixes(headers)
    if not prefixes:
        raise InputError(
            f"{path} needs the arrays images and labels, or train_images, train_labels and so on. "
            f"It has: {listing(headers) or 'none'}."
        )
    used = [f"{prefix}images" for prefix in prefixes]
    unused = [name for name in headers if name.endswith("images") and name not in used]
    if unused:
        raise InputError(
            f"{path}: {unused[0]} would be left out. Name it train_, val_ or test_images."
        )
    for prefix in prefixes:
        _check_pair(path, prefix, headers)
    if len({headers[f"{prefix}images"].shape[1:] for prefix in prefixes}) > 1:
        raise InputError(f"{path}: the splits' images differ in shape.")
    if len({math.prod(headers[f"{prefix}labels"].shape[1:]) for prefix in prefixes}) > 1:
        raise InputError(f"{path}: the splits' labels differ in shape.")


def _header(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> _Header:
    with archive.open(entry) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            return _Header(*np.lib.format.read_array_header_1_0(file), file.tell())
        return _Header(*np.lib.format.read_array_header_2_0(file), file.tell())


def _prefixes(headers: dict[str, _Header]) -> dict[str, int]:
    """Map the prefix of each pair of arrays, such as `train_`, to its split."""
    official = {
        f"{name}_": code for code, name in enumerate(SPLIT_NAMES) if f"{name}_images" in headers
    }
    if not official and "images" in headers:
        return {"": UNDECIDED}
    return official


def _check_pair(path: Path, prefix: str, headers: dict[str, _Header]) -> None:
    images, labels = headers[f"{prefix}images"], headers.get(f"{prefix}labels")
    shape = images.shape
    if labels is None:
        problem = f"{prefix}labels is missing."
    elif len(shape) == 4 and shape[1] in (1, 3) and shape[3] not in (1, 3):
        problem = f"{prefix}images has its channels first {shape}. Move them last."
    elif len(shape) not in (3, 4) or shape[3:] in ((2,), (4,)) or 0 in shape[1:]:
        problem = f"{prefix}images {shape} holds no images, grey or RGB, and no grey volumes."
    elif shape[1] * shape[2] > limits.IMAGE_PIXELS:
        problem = f"its images {shape[1:3]} are over the limit of {limits.IMAGE_PIXELS:,} pixels."
    elif math.prod(shape[1:]) > limits.VOLUME_VOXELS:
        problem = f"its volumes {shape[1:]} are over the limit of {limits.VOLUME_VOXELS:,} voxels."
    elif images.dtype != np.uint8:
        problem = f"{prefix}images is {images.dtype}. Scale it to uint8, from 0 to 255."
    elif math.prod(labels.shape[2:]) != 1 or not 0 < math.prod(labels.shape[1:]) <= limits.CLASSES:
        problem = f"{prefix}labels {labels.shape} needs a class, or a row of them, for each image."
    elif math.prod(labels.shape) > limits.LABEL_MATRIX_CELLS:
        problem = (
            f"{prefix}labels has more entries than the limit of {limits.LABEL_MATRIX_CELLS:,}."
        )
    elif labels.shape[:1] != shape[:1]:
        problem = (
            f"it has {shape[0]:,} {prefix}images and {math.prod(labels.shape):,} {prefix}labels."
        )
    else:
        return
    raise InputError(f"{path}: {problem}")


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _read(
    path: Path, reader: LabelReader, slicing: Slicing, class_names: list[str] | None
) -> tuple[Listing, Iterator[np.ndarray]]:
    headers = _check_npz(path)
    prefixes = _prefixes(headers)
    width = math.prod(headers[f"{next(iter(prefixes))}labels"].shape[1:])
    with _opened(path) as archive:
        parts = [_array(archive, f"{prefix}labels").reshape(-1, width) for prefix in prefixes]
        if "classes" in headers:
            class_names = _array(archive, "classes").ravel().astype(str).tolist()
        values = np.concatenate(parts)
        splits = np.repeat(list(prefixes.values()), [len(part) for part in parts])
        listed = reader.read_array(path, values, splits, class_names)
    names = [f"{prefix}images" for prefix in prefixes]
    chunks = _chunks(path, names, headers)
    shape = headers[names[0]].shape
    if len(shape) < 4 or shape[3] in (1, 3):
        return listed, chunks
    if len({tuple(np.delete(shape[1:], axis)) for axis in slicing.axes}) > 1:
        raise InputError(f"{path}: only cubes can be cut along several `axes`, not {shape[1:]}.")
    listed.examples = "volume"
    volumes = (volume[..., None] for chunk in chunks for volume in chunk)
    return listed, (np.array([*slicing.cut(volume, (1, 1, 1)).values()]) for volume in volumes)


def _chunks(path: Path, names: list[str], headers: dict[str, _Header]) -> Iterator[np.ndarray]:
    with _opened(path) as archive:
        for name in names:
            count, height, width, channels = (*headers[name].shape, 1)[:4]
            if headers[name].fortran:  # its images are not stored one after another
                yield _array(archive, name).reshape(count, height, width, channels)
                continue
            image_bytes = height * width * channels
            step = max(1, _CHUNK_BYTES // image_bytes)
            with archive.open(f"{name}.npy") as file:
                file.seek(headers[name].offset)
                for start in range(0, count, step):
                    rows = min(step, count - start)
                    pixels = np.frombuffer(file.read(rows * image_bytes), np.uint8)
                    yield pixels.reshape(rows, height, width, channels)
