"""Save this project's safetensors files atomically, and read them by memory map."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fl_sim.io.files import replacing
from fl_sim.utils.errors import MachineError

Tensors = Mapping[str, np.ndarray]

_DTYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "I64": "<i8",
    "I32": "<i4",
    "I16": "<i2",
    "I8": "i1",
    "U64": "<u8",
    "U32": "<u4",
    "U16": "<u2",
    "U8": "u1",
    "BOOL": "?",
}
_METADATA_KEY = "fl-sim"


def byte_count(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def checksum(tensors: Tensors, note: object = None) -> int:
    """Return the CRC-32 of a JSON note and of the tensors' names, shapes and values."""
    crc = zlib.crc32(json.dumps(note, sort_keys=True).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(f"{name}{tensors[name].shape}".encode(), crc)
        crc = zlib.crc32(np.ascontiguousarray(tensors[name]).data, crc)
    return crc


def save_tensors(path: Path, tensors: Tensors, note: object = None) -> None:
    """Store tensors and a JSON note durably, with a checksum of both."""
    envelope = json.dumps({"note": note, "crc32": checksum(tensors, note)}, allow_nan=False)
    _write(path, tensors, {_METADATA_KEY: envelope}, durable=True)


def load_tensors(path: Path) -> tuple[dict[str, np.ndarray], Any]:
    """Return the tensors and the note that `save_tensors` stored, if their checksum matches."""
    tensors, metadata = _read(path)
    try:
        envelope = json.loads(metadata[_METADATA_KEY])
        if envelope["crc32"] == checksum(tensors, envelope["note"]):
            return tensors, envelope["note"]
    except (KeyError, ValueError):
        pass
    raise _damaged(path, "its checksum does not match")


def save_transient(path: Path, tensors: Tensors) -> None:
    """Store tensors that live for one round, and so need no checksum and no flush to the disk."""
    _write(path, tensors, None, durable=False)


def load_transient(path: Path) -> dict[str, np.ndarray]:
    return _read(path)[0]


def _write(path: Path, tensors: Tensors, metadata: dict[str, str] | None, durable: bool) -> None:
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    with replacing(path, durable) as partial:
        partial.touch()
        usual_mode = partial.stat().st_mode  # safetensors would make the file private to its owner
        try:
            save_file(contiguous, partial, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        partial.chmod(usual_mode)


def _read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return the tensors, as views of the mapped file, and the metadata.

    The library checks the layout but would copy each tensor, so the views are made here.
    """
    try:
        with safe_open(path, framework="numpy") as opened:
            metadata = opened.metadata() or {}
        raw = np.asarray(np.memmap(path, np.uint8, mode="c"))
        header_end = 8 + int.from_bytes(raw[:8].tobytes(), "little")
        header = json.loads(raw[8:header_end].tobytes())
        header.pop("__metadata__", None)
        body = raw[header_end:]
        tensors = {}
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            tensors[name] = body[start:end].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        return tensors, metadata
    except FileNotFoundError as error:
        raise _damaged(path, "it is missing") from error
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise _damaged(path, str(error)) from error


def _damaged(path: Path, cause: str) -> MachineError:
    return MachineError(
        f"{path} is damaged: {cause}.\nRestore it from a backup, or start again in another folder."
    )


def read_rows(
    path: Path, rows: np.ndarray, row_shape: tuple[int, ...], dtype: type[np.generic]
) -> np.ndarray:
    """Read some rows of a file that holds nothing but an array."""
    values = np.empty((len(rows), *row_shape), dtype)
    with path.open("rb", buffering=0) as file:
        for value, row in zip(values, rows.tolist(), strict=True):
            if os.preadv(file.fileno(), [value.data], row * value.nbytes) < value.nbytes:
                raise MachineError(f"{path} is cut short. Delete it, and run the command again.")
    return values
