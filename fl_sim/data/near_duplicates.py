"""Find the images that are copies of one another: exact, recompressed or mirrored.

Thumbnails are hashed by random projections, and only neighbours in a bucket are compared. So the
time grows with the number of images, and not with its square.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

_THUMBNAIL_SIZE = 16
_DETAIL_SIZE = 32
_HASHES = 12
_NEIGHBOURS = 3
_MAX_DIFFERENCE = 4.0  # grey levels, as a root mean square over a thumbnail
_MAX_RELATIVE_DIFFERENCE = 0.12  # as a share of the thumbnail's standard deviation
_MIN_DETAIL_CORRELATION = 0.7  # two patients' scans do not share their fine detail
_CHUNK_BYTES = 2**22
_BATCH_ROWS = 2048
_MIRRORS = ((), (-1,), (-2,))  # the axes to flip: none, left to right, and top to bottom

ReadImages = Callable[[np.ndarray], np.ndarray]
"""Reads the images with the given indices. Mapped ones would stay in the process's memory."""


def find_copies(read: ReadImages, digests: np.ndarray) -> np.ndarray:
    """Give each image but a blank one the index of its first copy."""
    thumbnails = _thumbnails(read, len(digests))
    is_blank = thumbnails.min(axis=(1, 2)) == thumbnails.max(axis=(1, 2))
    not_blank = np.flatnonzero(~is_blank)
    first_exact_copy = first_of_each(digests)[not_blank]
    copies = [np.stack([not_blank, first_exact_copy], axis=1)]
    distinct = not_blank[first_exact_copy == not_blank]
    distinct = distinct[np.argsort(digests[distinct])]  # so that the files' order does not matter
    for mirror, pairs in _pairs_to_compare(thumbnails, distinct):
        alike = _are_alike(thumbnails[pairs[:, 0]], np.flip(thumbnails[pairs[:, 1]], mirror))
        for pair in pairs[alike]:
            if _share_detail(read(pair), mirror):
                copies.append(pair[None])
    return _connected_components(len(digests), np.concatenate(copies))


def first_of_each(values: np.ndarray) -> np.ndarray:
    """Give each value the index at which it first occurs."""
    _, firsts, numbers = np.unique(values, return_index=True, return_inverse=True)
    return np.asarray(firsts[numbers])


def join_units(groups: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Number the sets of images that are linked by having one patient, or by being copies.

    `copies` has the index of each image's first copy.
    """
    images = np.arange(len(groups))
    if np.array_equal(groups[copies], groups):
        return groups
    pairs = [np.stack([images, other], axis=1) for other in (first_of_each(groups), copies)]
    return _connected_components(len(groups), np.concatenate(pairs))


def _connected_components(count: int, pairs: np.ndarray) -> np.ndarray:
    """Give each image the lowest index that a chain of pairs leads to."""
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    if not len(pairs):
        return np.arange(count)
    from scipy.sparse import coo_array  # most data has no copies, and needs no SciPy
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    labels = connected_components(graph, directed=False)[1]
    return first_of_each(labels)


def _downsample(images: np.ndarray, size: int) -> np.ndarray:
    """Average the last two axes down to at most `size`, in a way that commutes with mirroring."""

    def weights(length: int) -> np.ndarray:
        edges = np.linspace(0, length, min(size, length) + 1)[:, None]
        covered = np.diff((edges - np.arange(length)).clip(0, 1), axis=0)
        return np.asarray(covered / covered.sum(axis=1, keepdims=True), np.float32)

    height, width = images.shape[-2:]
    return np.asarray(weights(height) @ images.astype(np.float32) @ weights(width).T)


def _thumbnails(read: ReadImages, count: int) -> np.ndarray:
    """Shrink each image's middle channel."""
    indices = np.arange(count)
    chunk_size = max(1, _CHUNK_BYTES // read(indices[:1]).nbytes)
    parts = []
    for start in range(0, count, chunk_size):
        images = read(indices[start : start + chunk_size])
        middle = images[..., images.shape[3] // 2]
        parts.append(_downsample(middle, _THUMBNAIL_SIZE).round().astype(np.uint8))
    return np.concatenate(parts)


def _centred(thumbnails: np.ndarray) -> np.ndarray:
    rows = thumbnails.reshape(len(thumbnails), -1).astype(np.float32)
    return np.asarray(rows - rows.mean(axis=1, keepdims=True))


def _pairs_to_compare(
    thumbnails: np.ndarray, images: np.ndarray
) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Yield batches of pairs that share a bucket, with the axes on which to flip the second."""
    count = len(images)
    if count < 2:
        return
    bits = min(30, math.ceil(math.log2(count)) + 8)
    planes = np.random.default_rng(0).standard_normal((thumbnails[0].size, _HASHES * bits), "f4")
    mean = _centred(thumbnails[images[:: max(1, count // _BATCH_ROWS)]]).mean(axis=0)

    def hashes(mirror: tuple[int, ...]) -> np.ndarray:
        parts = []
        for start in range(0, count, _BATCH_ROWS):
            rows = _centred(np.flip(thumbnails[images[start : start + _BATCH_ROWS]], mirror))
            signs = ((rows - mean) @ planes > 0).reshape(len(rows), _HASHES, bits)
            parts.append(signs @ (1 << np.arange(bits, dtype=np.int32)))
        return np.concatenate(parts)

    unflipped = hashes(())
    for mirror in _MIRRORS:
        flipped = hashes(mirror) if mirror else unflipped
        codes = [_bucket_pairs(unflipped[:, table], flipped[:, table]) for table in range(_HASHES)]
        lower, higher = np.divmod(np.unique(np.concatenate(codes)), count)
        pairs = images[np.stack([lower, higher], axis=1)]
        for start in range(0, len(pairs), _BATCH_ROWS):
            yield mirror, pairs[start : start + _BATCH_ROWS]


def _bucket_pairs(unflipped: np.ndarray, flipped: np.ndarray) -> np.ndarray:
    """Pair each flipped hash with a few equal unflipped ones, coded as lower * count + higher."""
    count = len(unflipped)
    order = np.argsort(unflipped, kind="stable")
    starts = np.searchsorted(unflipped[order], flipped)
    codes = []
    for step in range(_NEIGHBOURS):
        partners = order[(starts + step).clip(max=count - 1)]
        rows = np.flatnonzero((unflipped[partners] == flipped) & (partners != np.arange(count)))
        codes.append(np.minimum(rows, partners[rows]) * count + np.maximum(rows, partners[rows]))
    return np.concatenate(codes)


def _are_alike(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Say which pairs of thumbnails differ by little, apart from their mean brightness."""
    first = _centred(first)
    second = _centred(second)
    allowed = np.minimum(_MAX_DIFFERENCE, _MAX_RELATIVE_DIFFERENCE * first.std(axis=1))
    return np.asarray((first - second).std(axis=1) <= allowed)


def _share_detail(pair: np.ndarray, mirror: tuple[int, ...]) -> bool:
    """Say whether the fine detail of two images is correlated."""
    images = _downsample(pair.transpose(0, 3, 1, 2), _DETAIL_SIZE)
    first = _pixel_differences(images[0])
    second = _pixel_differences(np.flip(images[1], mirror))
    threshold = _MIN_DETAIL_CORRELATION * np.linalg.norm(first) * np.linalg.norm(second)
    return bool(first @ second >= threshold)


def _pixel_differences(image: np.ndarray) -> np.ndarray:
    """List the differences between neighbouring pixels, in both directions and all channels."""
    return np.concatenate([np.diff(image, axis=axis).ravel() for axis in (-1, -2)])
