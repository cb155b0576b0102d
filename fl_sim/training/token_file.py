"""A file of cached tokens, which is written and read a batch at a time, so memory stays flat."""

import logging
import shutil
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path

import numpy as np
from filelock import FileLock

from fl_sim.data.sources.listing import file_stamp
from fl_sim.io.files import read_json, replacing, write_json, writing
from fl_sim.io.tensors import read_rows
from fl_sim.utils.errors import InputError, MachineError

_SPARE_DISK_BYTES = 2**31  # tokens never take the room that a run needs for its checkpoints


@dataclass(frozen=True)
class TokenFile:
    """Float32 rows, one for each image, with their shape and checksum in a file beside them."""

    path: Path

    @cached_property
    def _shape(self) -> tuple[int, ...]:
        return tuple(read_json(self.path.with_suffix(".json"))["shape"])

    def ensure(self, size: int, compute: Callable[[], Iterable[np.ndarray]]) -> bool:
        """Write the file unless it is whole, and say whether it is there. `size` is in bytes."""
        if self._is_whole():
            return True
        folder = self.path.parents[1]
        if size + _SPARE_DISK_BYTES > shutil.disk_usage(folder).free:
            _warn_of_no_room(folder)
            return False
        with writing(self.path), FileLock(self.path.with_suffix(".lock")):
            if not self._is_whole():  # another process may have written it meanwhile
                self._write(compute())
        return True

    def _is_whole(self) -> bool:
        with suppress(InputError, MachineError, OSError, KeyError, TypeError):
            expected = read_json(self.path.with_suffix(".json"))["checksum"]
            return bool(_checksum(self.path, file_stamp(self.path)) == expected)
        return False

    def _write(self, batches: Iterable[np.ndarray]) -> None:
        shape, checksum = [0], 0
        with replacing(self.path) as partial, partial.open("wb") as file:
            for batch in batches:
                file.write(batch.data)
                checksum = zlib.crc32(batch.data, checksum)
                shape = [shape[0] + len(batch), *batch.shape[1:]]
        write_json(self.path.with_suffix(".json"), {"shape": shape, "checksum": checksum})

    def read(self, rows: np.ndarray) -> np.ndarray:
        return read_rows(self.path, rows, self._shape[1:], np.float32)


@lru_cache(maxsize=4096)
def _checksum(path: Path, stamp: str) -> int:
    """Read a file once in each process. `stamp` is in the key, so a changed one is read again."""
    checksum = 0
    with path.open("rb") as file:
        for block in iter(lambda: file.read(2**22), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum


@cache
def _warn_of_no_room(folder: Path) -> None:
    logging.getLogger("fl_sim").warning(
        "the disk of %s has no room for the network's tokens, so they are computed in every "
        "round. Point `cache-dir` to a larger disk for a faster run.",
        folder,
    )
