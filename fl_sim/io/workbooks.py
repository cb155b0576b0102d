"""Read the cells of an .xlsx workbook as text."""

import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from fl_sim.utils import limits
from fl_sim.utils.errors import InputError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_MERGE = re.compile(rb"""<(?:\w+:)?mergeCell\s[^>]*?ref=["']([A-Z]+[0-9]+:[A-Z]+[0-9]+)""")

Rows = Iterator[tuple[int, list[str]]]
"""Each row is a pair of its line number and its cells."""


def worksheets(path: Path) -> dict[str, Callable[[], Rows]]:
    """Map each visible worksheet's name to a function that iterates over its rows."""
    import openpyxl

    with _reading(path):
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
        size = sum(entry.file_size for entry in entries if "/media/" not in entry.filename)
        if size > limits.TEXT_FILE_BYTES:
            raise InputError(
                f"{path} decompresses to {size >> 20:,} MiB, "
                f"over the limit of {limits.TEXT_FILE_BYTES >> 20} MiB."
            )
        book = openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if not visible:
        raise InputError(f"{path} has no visible sheet of cells.")
    return {sheet.title: partial(_rows, path, sheet) for sheet in visible}


def _rows(path: Path, sheet: Any) -> Rows:
    """Stream a sheet's rows, and repeat a merged cell's value in each row that it spans."""
    sheet.reset_dimensions()  # some programs declare too few rows, and the rest would be lost
    rows = sheet.iter_rows(values_only=True)
    merges = _merges(path, sheet)
    open_merges: dict[int, tuple[int, str]] = {}  # by column: the last line, and the value
    cell_count = 0
    for line in itertools.count(1):
        with _reading(path):
            row = next(rows, None)
        if row is None:
            return
        cell_count += len(row)
        if cell_count > limits.TABLE_CELLS:
            raise InputError(f"{path} has more cells than the limit of {limits.TABLE_CELLS:,}.")
        cells = [_text(value) for value in row]
        for column, last_line in merges.get(line, ()):
            open_merges[column] = (last_line, cells[column] if column < len(cells) else "")
        open_merges = {column: merge for column, merge in open_merges.items() if line <= merge[0]}
        if any(cells):  # a row with no value of its own only makes the row above it taller
            cells += [""] * (max(open_merges, default=-1) + 1 - len(cells))
            for column, (_, value) in open_merges.items():
                cells[column] = value
        yield line, cells


def _merges(path: Path, sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """List, by its first line, each merged range's first column and last line.

    In the mode that streams a sheet, openpyxl does not read them.
    """
    from openpyxl.utils import range_boundaries

    merges: dict[int, list[tuple[int, int]]] = {}
    with _reading(path), zipfile.ZipFile(path) as archive:
        for reference in _MERGE.findall(archive.read(sheet._worksheet_path)):  # noqa: SLF001
            column, first, _, last = range_boundaries(reference.decode())
            merges.setdefault(first, []).append((column - 1, last))
    return merges


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return "" if value is None else str(value)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Silence openpyxl's warnings, and turn its errors into one that names the file."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            yield
    except InputError:
        raise
    except Exception as error:  # a damaged workbook raises all kinds
        raise InputError(
            f"{path} is not a readable workbook: {error}. Save it again, with no password."
        ) from error
