"""Read JSON files, and write files atomically, so that a kill or a full disk corrupts none."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fl_sim.utils.errors import InputError, MachineError

PARTIAL_SUFFIX = ".partial"

Stored = TypeVar("Stored", bound=BaseModel)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into an error that names it."""
    try:
        yield
    except OSError as error:
        raise MachineError(
            f"cannot write {path}: {error.strerror or error}.\n"
            "Nothing committed was lost. Free the space or the path, then run the same command."
        ) from error


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` in one rename."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            if durable:
                sync(partial)
            partial.replace(path)
            if durable:
                sync(path.parent)
    finally:
        with suppress(OSError):
            partial.unlink()


def restrict_to_owner(folder: Path) -> None:
    """Create the folder if it is missing, and let only its owner access it."""
    with writing(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.stat().st_mode & 0o077:
            with suppress(PermissionError):  # another user's, who has chosen to share it
                folder.chmod(0o700)


def sync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace", newline="")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}.") from error


def read_versioned(path: Path, newest_format: int) -> dict[str, Any]:
    """Read a JSON object, and refuse it if its `format` is newer than this release knows."""
    stored = read_json(path)
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise InputError(f"{path} is damaged: it has no format version.")
    if stored["format"] > newest_format:
        raise InputError(
            f"{path} has format {stored['format']}, and this release reads up to "
            f"{newest_format}. Upgrade fl-sim."
        )
    return stored


def read_record(path: Path, kind: type[Stored], newest_format: int) -> Stored:
    """Read a versioned JSON file, and validate it as the pydantic model `kind`."""
    try:
        return kind.model_validate(read_versioned(path, newest_format))
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(part for part in first["loc"] if isinstance(part, str))
        problem = first["msg"].removeprefix("Value error, ")
        raise InputError(f"{path} is damaged, in {field}: {problem}.") from error


def holds_other_things(folder: Path, ours: Collection[str] = ()) -> bool:
    """Say whether the path is a file, or a folder with an entry that `ours` does not name."""
    if not folder.exists():
        return False
    return not folder.is_dir() or bool(set(os.listdir(folder)) - set(ours))


def require_unused(folder: Path) -> None:
    """Refuse to put new output where something else already is."""
    if holds_other_things(folder):
        raise InputError(f"{folder} exists and is not an empty folder. Choose another `out`.")
