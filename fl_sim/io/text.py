"""Text as editors save it, and CSV that spreadsheets can open."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from charset_normalizer import from_bytes

from fl_sim.utils import limits
from fl_sim.utils.errors import InputError

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def read_text(path: Path) -> str:
    """The file's text, whatever its encoding and line ends."""
    try:
        if path.stat().st_size > limits.TEXT_FILE_BYTES:
            raise InputError(f"{path} is over the limit of {limits.TEXT_FILE_BYTES >> 20} MiB.")
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    if raw.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is a workbook or an archive, not text. Save it as CSV.")
    readings = from_bytes(
        raw, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if not readings:
        raise InputError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    text = max(map(str, readings), key=_plainness)
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _plainness(text: str) -> tuple[int, int]:
    """The library ranks prose, and takes some valid UTF-8 tables for Windows-1252."""
    start = text[:4096]
    return len(start.encode("ascii", "ignore")) - 2 * start.count("\0"), -len(text)


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """CSV in which a spreadsheet takes no text for a formula."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [
            f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
            for cell in row
        ]
        for row in rows
    )
    return text.getvalue()
