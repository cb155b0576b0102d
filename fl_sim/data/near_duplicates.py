"""Finding the images that are copies of one another: exact, recompressed or mirrored.

Thumbnails are hashed by random projections, and only neighbours in a bucket are compared. So the
time grows with the number of images, and not with its square.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

_SIDE, _DETAIL_SIDE = 16, 32
_HASHES, _NEIGHBOURS = 12, 3
_MOST_DIFFERENCE = 4.0  # grey levels, as a root mean square over a thumbnail
_MOST_OF_CONTRAST = 0.12
_LEAST_DETAIL = 0.7  # the correlation of fine detail, which two patients' scans do not share
_CHUNK_BYTES, _ROWS_AT_ONCE = 2**22, 2048
_MIRRORS = ((), (-1,), (-2,))  # the axes to flip: none, left to right, and top to bottom


def find_copies(file: Path, pixels: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """Give each image but a blank one the index of its first copy. `file` holds `pixels`."""
    thumbnails = _thumbnails(file, pixels.shape)
    _, firsts, kinds = np.unique(digests, return_index=True, return_inverse=True)
    is_blank = thumbnails.min(axis=(1, 2)) == thumbnails.max(axis=(1, 2))
    shown = np.flatnonzero(~is_blank)
    pairs = [np.stack([shown, firsts[kinds][shown]], axis=1)]
    distinct = firsts[~is_blank[firsts]]
    for mirror, candidates in _candidates(thumbnails, distinct):
        alike = _are_alike(
            thumbnails[candidates[:, 0]], np.flip(thumbnails[candidates[:, 1]], mirror)
        )
        pairs += [pair[None] for pair in candidates[alike] if _share_detail(pixels[pair], mirror)]
    return _components(len(digests), np.concatenate(pairs))


def join_units(groups: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Number the sets of images that are linked by having one patient, or by being copies."""
    images = np.arange(len(groups))
    if np.array_equal(groups[copies], groups):
        return groups
    first_of_group = np.unique(groups, return_index=True)[1][groups]
    pairs = [np.stack([images, other], axis=1) for other in (first_of_group, copies)]
    return _components(len(groups), np.concatenate(pairs))


def _components(count: int, pairs: np.ndarray) -> np.ndarray:
    """Give each image the lowest index that a chain of pairs leads to."""
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    if not len(pairs):
        return np.arange(count)
    from scipy.sparse import coo_array  # most data has no copies, and needs no SciPy
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    labels = connected_components(graph, directed=False)[1]
    return np.asarray(np.unique(labels, return_index=True)[1][labels], np.int64)


def _shrunk(images: np.ndarray, side: int) -> np.ndarray:
    """Average the last two axes down to at most `side`, in a way that commutes with mirroring."""

    def weights(length: int) -> np.ndarray:
        edges = np.linspace(0, length, min(side, length) + 1)[:, None]
        covered = np.diff((edges - np.arange(length)).clip(0, 1), axis=0)
        return np.asarray(covered / covered.sum(axis=1, keepdims=True), np.float32)

    height, width = images.shape[-2:]
    return np.asarray(weights(height) @ images.astype(np.float32) @ weights(width).T)


def _thumbnails(file: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Shrink each image's middle channel. The file is read, not mapped, to keep memory flat."""
    size, parts = math.prod(shape[1:]), []
    with file.open("rb") as opened:
        while chunk := opened.read(max(1, _CHUNK_BYTES // size) * size):
            images = np.frombuffer(chunk, np.uint8).reshape(-1, *shape[1:])[..., shape[3] // 2]
            parts.append(_shrunk(images, _SIDE).round().astype(np.uint8))
    return np.concatenate(parts)


def _centred(thumbnails: np.ndarray) -> np.ndarray:
    rows = thumbnails.reshape(len(thumbnails), -1).astype(np.float32)
    return np.asarray(rows - rows.mean(axis=1, keepdims=True))


def _candidates(
    thumbnails: np.ndarray, images: np.ndarray
) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Yield batches of pairs that share a bucket, if the second of each is mirrored so."""
    count = len(images)
    if count < 2:
        return
    bits = min(30, math.ceil(math.log2(count)) + 8)
    planes = np.random.default_rng(0).standard_normal((thumbnails[0].size, _HASHES * bits), "f4")
    mean = _centred(thumbnails[images[:: max(1, count // _ROWS_AT_ONCE)]]).mean(axis=0)

    def hashes(mirror: tuple[int, ...]) -> np.ndarray:
        parts = []
        for start in range(0, count, _ROWS_AT_ONCE):
            rows = _centred(np.flip(thumbnails[images[start : start + _ROWS_AT_ONCE]], mirror))
            signs = ((rows - mean) @ planes > 0).reshape(len(rows), _HASHES, bits)
            parts.append(signs @ (1 << np.arange(bits, dtype=np.int32)))
        return np.concatenate(parts)

    plain = hashes(())
    for mirror in _MIRRORS:
        flipped = hashes(mirror) if mirror else plain
        found = [_bucket_pairs(plain[:, at], flipped[:, at]) for at in range(_HASHES)]
        pairs = images[np.stack(np.divmod(np.unique(np.concatenate(found)), count), axis=1)]
        for start in range(0, len(pairs), _ROWS_AT_ONCE):
            yield mirror, pairs[start : start + _ROWS_AT_ONCE]


def _bucket_pairs(plain: np.ndarray, flipped: np.ndarray) -> np.ndarray:
    """Pair each flipped hash with a few equal plain ones, as lower * count + higher."""
    order, count, codes = np.argsort(plain, kind="stable"), len(plain), []
    starts = np.searchsorted(plain[order], flipped)
    for step in range(_NEIGHBOURS):
        partners = order[(starts + step).clip(max=count - 1)]
        own = np.flatnonzero((plain[partners] == flipped) & (partners != np.arange(count)))
        codes.append(np.minimum(own, partners[own]) * count + np.maximum(own, partners[own]))
    return np.concatenate(codes)


def _are_alike(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    one, other = _centred(first), _centred(second)
    allowed = np.minimum(_MOST_DIFFERENCE, _MOST_OF_CONTRAST * one.std(axis=1))
    return np.asarray((one - other).std(axis=1) <= allowed)


def _share_detail(pair: np.ndarray, mirror: tuple[int, ...]) -> bool:
    """Compare the differences between neighbouring pixels, in all the channels."""
    one, other = _shrunk(pair.transpose(0, 3, 1, 2), _DETAIL_SIDE)
    first, second = (
        np.concatenate([np.diff(image, axis=axis).ravel() for axis in (-1, -2)])
        for image in (one, np.flip(other, mirror))
    )
    return bool(first @ second >= _LEAST_DETAIL * np.linalg.norm(first) * np.linalg.norm(second))
