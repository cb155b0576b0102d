"""Text and tables as editors and spreadsheets save them."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from charset_normalizer import from_bytes

from fl_sim.basics import limits
from fl_sim.basics.errors import InputError

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_SEPARATORS = ",;\t|"
_MOST_ROWS_ABOVE_HEADER = 50
_CONTROL = re.compile(r"[\x00-\x1f]")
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


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, list[str]]
    lines: list[int]
    other_columns: list[str]

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]}: {problem}")

    def filled(self, column: str) -> list[str]:
        """A column in which every row must have a value."""
        values = self.columns[column]
        if "" in values:
            raise self.error(values.index(""), f"the column '{column}' is empty.")
        for row, value in enumerate(values):
            if _CONTROL.search(value):  # it would silently make one more class or client
                raise self.error(row, f"the {column} {value!r} holds a control character.")
        return values


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Table:
    text = read_text(path)
    if text.count("\n") > limits.TABLE_ROWS + _MOST_ROWS_ABOVE_HEADER:
        raise InputError(f"{path} has more rows than the limit of {limits.TABLE_ROWS:,}.")
    header, rows = _find_header(path, text, required)
    wanted = {name: header.index(name) for name in (*required, *optional) if name in header}
    for name in wanted:
        if header.count(name) > 1:
            raise InputError(f"{path} has two columns named '{name}'. Remove one.")
    others = [name for name in header if name and name not in wanted]
    table = Table(path, {name: [] for name in wanted}, [], others)
    for line, cells in rows:
        if not any(cells) or _as_header(cells) == header:
            continue
        table.lines.append(line)
        if len(table.lines) > limits.TABLE_ROWS:
            raise InputError(f"{path} has more rows than the limit of {limits.TABLE_ROWS:,}.")
        if any(cells[len(header) :]):
            raise table.error(
                -1, "more cells than the header. Quote values that hold the separator."
            )
        for name, position in wanted.items():
            table.columns[name].append(cells[position] if position < len(cells) else "")
    if not table.lines:
        raise InputError(f"{path} has a header and no rows.")
    return table


def _find_header(
    path: Path, text: str, required: Sequence[str]
) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    for separator in _SEPARATORS:
        rows = _rows(path, text, separator)
        for _, cells in itertools.islice(rows, _MOST_ROWS_ABOVE_HEADER):
            if set(required) <= set(header := _as_header(cells)):
                return header, rows
    raise InputError(
        f"{path} has no header row with the columns {', '.join(required)}. "
        f"It starts with: {text.strip().partition(chr(10))[0][:80]!r}"
    )


def _rows(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip().strip("\0\u200b\ufeff") for cell in cells]
    except csv.Error as error:
        raise InputError(
            f"{path}, line {reader.line_num}: {error}. Is a quote left open?"
        ) from error


def _as_header(cells: list[str]) -> list[str]:
    return [cell.casefold() for cell in cells]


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
