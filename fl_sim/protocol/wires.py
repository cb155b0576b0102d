"""Wire formats: the ways in which tensors are encoded in a Flower message."""

import json
import math
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from flwr.app import Array, ArrayRecord
from pydantic import TypeAdapter

from fl_sim.io.tensors import Tensors, load_transient, save_transient
from fl_sim.utils.cores import on_all_cores

WireKind = Literal["file", "named", "flat"]


class Wire:
    """The base wire format, which sends each tensor unchanged as an array of the same name."""

    kind: WireKind = "named"

    def pack(self, tensors: Tensors) -> ArrayRecord:
        return ArrayRecord({name: Array(np.asarray(tensor)) for name, tensor in tensors.items()})

    def unpack(self, arrays: ArrayRecord) -> Tensors:
        return {name: _to_numpy(array) for name, array in arrays.items()}

    def keep_only(self, arrays: ArrayRecord) -> None:
        """Free whatever earlier messages still hold, apart from these arrays."""


@dataclass(frozen=True)
class FileWire(Wire):
    """The format for simulation: it sends the name of a file, which the receiver memory-maps."""

    folder: Path
    kind: WireKind = "file"

    def pack(self, tensors: Tensors) -> ArrayRecord:
        name = f"{uuid.uuid4().hex}.safetensors"
        save_transient(self.folder / name, tensors)
        return ArrayRecord({"file": _text_array(name)})

    def unpack(self, arrays: ArrayRecord) -> Tensors:
        return load_transient(self.path(arrays))

    def path(self, arrays: ArrayRecord) -> Path:
        return self.folder / _to_numpy(arrays["file"]).tobytes().decode()

    def keep_only(self, arrays: ArrayRecord) -> None:
        stale = set(self.folder.iterdir()) - {self.path(arrays)}
        on_all_cores(_discard, stale)


def _discard(path: Path) -> None:
    """Remove a file if possible. NFS renames one that is still mapped, and then refuses to."""
    with suppress(OSError):
        path.unlink()


class FlatWire(Wire):
    """The format for a network: one array and its layout, as Flower sends each array separately."""

    kind: WireKind = "flat"

    def pack(self, tensors: Tensors) -> ArrayRecord:
        layout = {name: tensor.shape for name, tensor in tensors.items()}
        pieces = [tensor.ravel() for tensor in tensors.values()]
        flat = np.concatenate(pieces) if pieces else np.empty(0, np.float32)
        dtype = "uint64" if flat.dtype == np.uint64 else "float32"  # secure aggregation uses uint64
        return ArrayRecord({"layout": _text_array(json.dumps(layout)), dtype: Array(flat)})

    def unpack(self, arrays: ArrayRecord) -> Tensors:
        dtype = "uint64" if "uint64" in arrays else "float32"
        if set(arrays) != {"layout", dtype}:
            raise ValueError("it sent no layout of its tensors")
        layout = _to_numpy(arrays["layout"]).tobytes()
        shapes = TypeAdapter(dict[str, tuple[int, ...]]).validate_json(layout)
        flat = _to_numpy(arrays[dtype])
        sizes = [math.prod(shape) for shape in shapes.values()]
        if flat.shape != (sum(sizes),):
            raise ValueError(f"its layout lists {sum(sizes):,} numbers, and it sent {flat.size:,}")
        pieces = np.split(flat, np.cumsum(sizes, dtype=np.int64))
        return {
            name: piece.reshape(shape)
            for (name, shape), piece in zip(shapes.items(), pieces, strict=False)
        }


def _text_array(text: str) -> Array:
    return Array(np.frombuffer(text.encode(), np.uint8))


def _to_numpy(array: Array) -> np.ndarray:
    try:
        return array.numpy()
    except (EOFError, TypeError, MemoryError) as error:
        raise ValueError(f"it sent an unreadable array ({error})") from error
