"""How tensors ride in a message."""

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
    """How tensors ride in a message. This base carries them as they are, one array to a name."""

    kind: WireKind = "named"

    def pack(self, tensors: Tensors) -> ArrayRecord:
        return ArrayRecord({name: Array(np.asarray(tensor)) for name, tensor in tensors.items()})

    def unpack(self, arrays: ArrayRecord) -> Tensors:
        return {name: _numbers(array) for name, array in arrays.items()}

    def keep_only(self, arrays: ArrayRecord) -> None:
        """Free what earlier messages held."""


@dataclass(frozen=True)
class FileWire(Wire):
    """In simulation: the name of a file that the receiver memory-maps."""

    folder: Path
    kind: WireKind = "file"

    def pack(self, tensors: Tensors) -> ArrayRecord:
        name = f"{uuid.uuid4().hex}.safetensors"
        save_transient(self.folder / name, tensors)
        return ArrayRecord({"file": _text_array(name)})

    def unpack(self, arrays: ArrayRecord) -> Tensors:
        return load_transient(self.path(arrays))

    def path(self, arrays: ArrayRecord) -> Path:
        return self.folder / _numbers(arrays["file"]).tobytes().decode()

    def keep_only(self, arrays: ArrayRecord) -> None:
        spent = set(self.folder.iterdir()) - {self.path(arrays)}
        on_all_cores(_discard, spent)


def _discard(path: Path) -> None:
    """NFS renames a removed file that is still mapped, and refuses to remove it again."""
    with suppress(OSError):
        path.unlink()


class FlatWire(Wire):
    """Over a network, where Flower sends each array on its own: one array, and its layout."""

    kind: WireKind = "flat"

    def pack(self, tensors: Tensors) -> ArrayRecord:
        layout = {name: tensor.shape for name, tensor in tensors.items()}
        flat = np.concatenate([one.ravel() for one in tensors.values()] or [np.empty(0, "f4")])
        kind = "uint64" if flat.dtype == np.uint64 else "float32"  # masked, or plain
        return ArrayRecord({"layout": _text_array(json.dumps(layout)), kind: Array(flat)})

    def unpack(self, arrays: ArrayRecord) -> Tensors:
        kind = "uint64" if "uint64" in arrays else "float32"
        if set(arrays) != {"layout", kind}:
            raise ValueError("it sent no layout of its tensors")
        shapes = TypeAdapter(dict[str, tuple[int, ...]]).validate_json(
            _numbers(arrays["layout"]).tobytes()
        )
        flat, sizes = _numbers(arrays[kind]), [math.prod(shape) for shape in shapes.values()]
        if flat.shape != (sum(sizes),):
            raise ValueError(f"its layout lists {sum(sizes):,} numbers, and it sent {flat.size:,}")
        pieces = np.split(flat, np.cumsum(sizes, dtype=np.int64))
        return {
            name: piece.reshape(shape)
            for (name, shape), piece in zip(shapes.items(), pieces, strict=False)
        }


def _text_array(text: str) -> Array:
    return Array(np.frombuffer(text.encode(), np.uint8))


def _numbers(array: Array) -> np.ndarray:
    try:
        return array.numpy()
    except (EOFError, TypeError, MemoryError) as error:
        raise ValueError(f"it sent an unreadable array ({error})") from error
