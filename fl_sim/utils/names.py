"""Comparing, sorting and cleaning the names that people give to classes, domains and clients."""

import re
import unicodedata
from collections.abc import Iterable

from fl_sim.utils.seeds import digest


def _normalized(name: str) -> str:
    """Return a name in NFC form, without surrogates, which JSON cannot hold.

    Python uses surrogates for the bytes of a file name that it cannot decode.
    """
    raw = name.encode(errors="surrogateescape")
    try:
        text = raw.decode()
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    return unicodedata.normalize("NFC", text).strip()


def name_key(name: str) -> str:
    """Return a key that ignores case, and accents' encoding, which macOS decomposes."""
    return _normalized(name).casefold()


def natural_order(names: Iterable[str]) -> list[str]:
    """Sort without regard to case, and with 2 before 10."""

    def key(name: str) -> tuple[str, str]:
        return re.sub(r"\d+", lambda number: number[0].zfill(20), name_key(name)), name

    return sorted(names, key=key)


def unify(names: list[str]) -> list[str]:
    """Return the same list with one spelling for each name."""
    spellings = {name: name_key(name) for name in sorted(set(names))}
    chosen = {key: _normalized(name) for name, key in spellings.items()}
    return [chosen[spellings[name]] for name in names]


def path_parts(path: str) -> list[str]:
    """Split a path as someone wrote it, at either kind of slash."""
    return [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]


def file_name(name: str) -> str:
    """Return a name that is a safe path component on any file system, and unique to `name`."""
    plain = re.sub(r"[^a-z0-9_-]+", "_", name.lower()).lstrip("-")[:80]
    return plain if plain and plain == name else f"{plain}.{digest(name)[:8]}"


def plain_integer(cell: str) -> str:
    """Turn a spreadsheet's 1.0, 1,00 or 1.0E+00 into 1. Leave 1,000, which may be a thousand."""
    return re.sub(r"^(-?[0-9]+)[.,](00?|0+[Ee]\+00)$", r"\1", cell)


def canonical_id(group: str) -> str:
    """Spell a patient's id so that it stays the same when a spreadsheet turns 007 into 7."""
    plain = name_key(plain_integer(group))
    return plain.lstrip("0") if plain.isdecimal() else plain
