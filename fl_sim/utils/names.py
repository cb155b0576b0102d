"""Names that people chose for classes, domains and clients."""

import re
import unicodedata
from collections.abc import Iterable

from fl_sim.utils.seeds import digest


def _tidied(name: str) -> str:
    """Python keeps undecodable bytes of a file name as surrogates, which JSON cannot hold."""
    raw = name.encode(errors="surrogateescape")
    try:
        text = raw.decode()
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    return unicodedata.normalize("NFC", text).strip()


def name_key(name: str) -> str:
    """Equal for two spellings of one name: macOS decomposes accents, and people vary the case."""
    return _tidied(name).casefold()


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorted without regard to case, and with 2 before 10."""

    def key(name: str) -> tuple[str, str]:
        return re.sub(r"\d+", lambda number: number[0].zfill(20), name_key(name)), name

    return sorted(names, key=key)


def unify(names: list[str]) -> list[str]:
    """The same list, with one spelling for each name."""
    spellings = {name: name_key(name) for name in sorted(set(names))}
    chosen = {key: _tidied(name) for name, key in spellings.items()}
    return [chosen[spellings[name]] for name in names]


def path_parts(path: str) -> list[str]:
    """Of a path as someone wrote it, with either kind of slash."""
    return [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]


def file_name(name: str) -> str:
    """A name that is safe as one path component on any file system, and unique to `name`."""
    plain = re.sub(r"[^a-z0-9_-]+", "_", name.lower()).lstrip("-")[:80]
    return plain if plain and plain == name else f"{plain}.{digest(name)[:8]}"


def whole(cell: str) -> str:
    """A spreadsheet may write 1 as 1.0, 1,00 or 1.0E+00. Three zeros could be a thousand."""
    return re.sub(r"^(-?[0-9]+)[.,](00?|0+[Ee]\+00)$", r"\1", cell)
