"""Read text in any common encoding, and write CSV that spreadsheets can open safely."""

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
    """Return a file's text, whatever its encoding and line endings."""
    try:
        if path.stat().st_size > limits.TEXT_FILE_BYTES:
            raise InputError(f"{path} is over the limit of {limits.TEXT_FILE_BYTES >> 20} MiB.")
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    if raw.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is a workbook or an archive, not text. Save it as CSV.")
    decodings = from_bytes(
        raw, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if not decodings:
        raise InputError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    text = max(map(str, decodings), key=_ascii_score)
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _ascii_score(text: str) -> tuple[int, int]:
    """Score one decoding of a file: more ASCII is better, and then shorter text.

    charset_normalizer's own ranking is for prose, and takes some UTF-8 tables for Windows-1252.
    """
    start = text[:4096]
    return len(start.encode("ascii", "ignore")) - 2 * start.count("\0"), -len(text)


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """Format rows as CSV, and escape any text that a spreadsheet would run as a formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue()


def _escape_formula(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell
