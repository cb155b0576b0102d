"""A file of cached tokens, which is written and read a batch at a time, so memory stays flat."""

import logging
import math
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from filelock import FileLock

from fl_sim.io.files import read_json, replacing, write_json, writing
from fl_sim.io.tensors import read_rows
from fl_sim.utils.errors import InputError, MachineError

_SPARE_DISK_BYTES = 2**31  # tokens never take the room that a run needs for its checkpoints


@dataclass(frozen=True)
class TokenFile:
    """Float32 rows, one for each image, with their shape in a small file beside them."""

    path: Path

    @property
    def _shape_file(self) -> Path:
        return self.path.with_suffix(".json")

    @cached_property
    def _shape(self) -> tuple[int, ...]:
        return tuple(read_json(self._shape_file))

    def ensure(self, size: int, compute: Callable[[], Iterable[np.ndarray]]) -> bool:
        """Write the file if it is missing, and say whether it is there. `size` is in bytes."""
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
        with suppress(InputError, MachineError, OSError, TypeError):
            return bool(self.path.stat().st_size == 4 * math.prod(read_json(self._shape_file)))
        return False

    def _write(self, batches: Iterable[np.ndarray]) -> None:
        shape = [0]
        with replacing(self.path) as partial, partial.open("wb") as file:
            for batch in batches:
                file.write(batch.data)
                shape = [shape[0] + len(batch), *batch.shape[1:]]
        write_json(self._shape_file, shape)

    def read(self, rows: np.ndarray) -> np.ndarray:
        return read_rows(self.path, rows, self._shape[1:], np.float32)


@cache
def _warn_of_no_room(folder: Path) -> None:
    logging.getLogger("fl_sim").warning(
        "the disk of %s has no room for the network's tokens, so they are computed in every "
        "round. Point `cache-dir` to a larger disk for a faster run.",
        folder,
    )
